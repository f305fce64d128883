"""Reports progress from a thread, so that slow work neither delays a report nor waits for one."""

import logging
import threading
from collections.abc import Callable
from typing import Self

from nasmith.errors import TrialCancelledError

log = logging.getLogger(__name__)


class KeepAlive:
    """A context that calls `send_heartbeat` with the latest progress every `interval` seconds.

    `send_heartbeat` returns False to cancel the work. The instance is a `Progress` callback.

    If `send_heartbeat` raises, the heartbeats continue, so one failed request does not expire the lease.
    Consecutive errors of one type are logged once, with the traceback.
    """

    def __init__(self, send_heartbeat: Callable[[float | None], bool], interval: float) -> None:
        self._send_heartbeat, self._interval = send_heartbeat, interval
        self._progress: float | None = None
        self._closed = threading.Event()
        self.is_active = True

    def __enter__(self) -> Self:
        threading.Thread(target=self._run_heartbeat_loop, name="heartbeat", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    def __call__(self, progress: float) -> None:
        if not self.is_active:
            raise TrialCancelledError
        self._progress = min(1.0, max(0.0, progress))

    def _run_heartbeat_loop(self) -> None:
        last_error_type: type[Exception] | None = None
        while self.is_active and not self._closed.wait(self._interval):
            try:
                self.is_active = self._send_heartbeat(self._progress)
                last_error_type = None
            except Exception as error:
                # The owner may close its client while the last request is in flight.
                if type(error) is not last_error_type and not self._closed.is_set():
                    log.exception("a heartbeat failed; retrying every %g s", self._interval)
                last_error_type = type(error)


Progress = Callable[[float], None]
"""A callback that takes the completed fraction of the work, and may raise `TrialCancelledError`."""


def ignore_progress(fraction: float) -> None:
    """The `Progress` callback of work that is never cancelled."""
