"""Starts and supervises a master and a controller on a state directory, and finds a running service."""

import fcntl
import json
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from nasmith.errors import NasmithError
from nasmith.settings import Settings, derive_worker_token
from nasmith.utils.process import GRACE_SECONDS

LOCK_POLL_SECONDS = 0.05
STARTUP_SECONDS = 30
MAX_QUICK_EXITS = 3
"""A process is not restarted if each of its first `MAX_QUICK_EXITS` runs fails within `STARTUP_SECONDS`."""


class ServiceAddress(NamedTuple):
    """The description of a running service that its lock file contains."""

    url: str
    pid: int
    has_workers: bool
    is_temporary: bool
    """Whether the service was started for one command, and stops when that command exits."""

    @property
    def is_short_lived(self) -> bool:
        """Whether it is a temporary master without workers, which typically stops within seconds."""
        return self.is_temporary and not self.has_workers


class ServiceAlreadyRunningError(NasmithError):
    """The state directory is locked. `address` is None during a restore, a startup or a shutdown."""

    def __init__(self, home: Path, address: ServiceAddress | None) -> None:
        super().__init__(
            f"a service is already running on {home} at {address.url} (process {address.pid})"
            if address
            else f"a restore or a service is already running on {home}"
        )
        self.address = address


class ChildProcess:
    """A `python -m` process that is restarted when it dies and stops when its standard input closes."""

    def __init__(
        self, args: Sequence[str], env: dict[str, str], fds: Sequence[int] = (), log: IO[bytes] | None = None
    ) -> None:
        """Run `python -m *args`. It inherits the file descriptors `fds`, and writes its output to `log`."""
        # -P: a file such as random.py in the user's working directory must not shadow a module.
        command = [sys.executable, "-P", "-m", *args]
        self._spawn = partial(
            subprocess.Popen, command, env=env, pass_fds=fds, stdin=subprocess.PIPE, stdout=log, stderr=log
        )
        self.name = args[0].removeprefix("nasmith_").rpartition(".")[2]
        self._process, self._started_at = self._spawn(), time.monotonic()
        self._remaining_attempts: float = MAX_QUICK_EXITS

    def restart_if_exited(self) -> bool:
        """Restart the process if it has exited. Return False if it has reached `MAX_QUICK_EXITS`."""
        if (exit_code := self._process.poll()) is not None:
            failed_early = exit_code > 0 and time.monotonic() - self._started_at < STARTUP_SECONDS
            self._remaining_attempts = self._remaining_attempts - 1 if failed_early else math.inf
            if self._remaining_attempts <= 0:
                return False
            self.stop()
            self._process, self._started_at = self._spawn(), time.monotonic()
        return True

    def supervise(self) -> None:
        """Restart the process whenever it exits, until SIGINT or SIGTERM, and then stop it."""
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            while self.restart_if_exited():
                time.sleep(0.2)
            raise NasmithError(f"the {self.name} could not start")
        except KeyboardInterrupt:
            pass
        finally:
            self.stop()

    def stop(self) -> None:
        try:
            self._process.communicate(timeout=GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def start_controller(
    settings: Settings, url: str, *, dashboard: bool, head: str | None = None, log: IO[bytes] | None = None
) -> ChildProcess:
    """Start a controller for the master at `url`, on the Ray cluster `head` or else on a private Ray."""
    args = ["nasmith_controller", *["--dashboard"] * dashboard, *([f"--ray={head}"] if head else [])]
    # Ray's workers inherit this environment, so it must not contain the master's credentials.
    overrides = {"url": url, "token": derive_worker_token(settings.get_token()), "database_url": None}
    return ChildProcess(args, settings.model_copy(update=overrides).build_environment(), log=log)


class Service:
    """A master, with a controller if `workers`, that runs from construction until `stop`.

    A `temporary` service logs to `service.log`. Raises `ServiceAlreadyRunningError` if the state directory
    is locked.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        data_roots: Sequence[Path] = (),
        workers: bool = True,
        temporary: bool = False,
    ) -> None:
        self.error: str | None = None
        """The reason why the service stopped, if one of its processes could not start."""
        self.stopped = threading.Event()
        self._log_path = settings.ensure_directory() / "service.log" if temporary else None
        with ExitStack() as stack:
            lock = stack.enter_context(lock_state_directory(settings))
            # The socket outlives any one master, so clients wait for a restart instead of failing to connect.
            listener = stack.enter_context(_create_listener(host, port))
            bound_host, port = listener.getsockname()[:2]
            bound_host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound_host, bound_host)
            self.url = f"http://[{bound_host}]:{port}" if ":" in bound_host else f"http://{bound_host}:{port}"
            log = stack.enter_context(self._log_path.open("wb")) if self._log_path else None
            self._error_file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            socket_fd, error_fd = listener.fileno(), self._error_file.fileno()
            args = ["nasmith_master", f"--socket={socket_fd}", f"--error-file={error_fd}"]
            args += [f"--data-root={root}" for root in data_roots]
            # The master shares the lock, so no second one can start while an orphan is still writing.
            descriptors = (socket_fd, lock.fileno(), error_fd)
            self._children = [ChildProcess(args, settings.build_environment(), descriptors, log)]
            stack.callback(self._children[0].stop)
            if workers:
                self._children.append(start_controller(settings, self.url, dashboard=not temporary, log=log))
                stack.callback(self._children[1].stop)
            json.dump(ServiceAddress(self.url, os.getpid(), workers, temporary), lock)
            lock.flush()
            stack.callback(lock.truncate, 0)
            self._stack = stack.pop_all()
        self._supervisor = threading.Thread(target=self._supervise_children, name="supervisor", daemon=True)
        self._supervisor.start()

    def stop(self) -> None:
        self.stopped.set()
        self._supervisor.join()

    def _supervise_children(self) -> None:
        while not self.stopped.wait(0.1):
            for child in self._children:
                if not child.restart_if_exited():
                    self.error = self.error or self._describe_startup_failure(child)
                    self.stopped.set()
        self._stack.close()

    def _describe_startup_failure(self, child: ChildProcess) -> str:
        """Return a message for `child` with the master's last reported error, or else the log's last line."""
        self._error_file.seek(0)
        output = self._error_file.read() if child is self._children[0] else b""
        if not output and self._log_path:
            output = self._log_path.read_bytes()
        cause = output.decode(errors="replace").strip().rpartition("\n")[2]
        message = f"the {child.name} could not start" + (f": {cause}" if cause else "")
        return f"{message} (more in {self._log_path})" if self._log_path else message


def start_service(settings: Settings, *, workers: bool, temporary: bool = False, **options: Any) -> Service:
    """Start a `Service`, waiting up to `GRACE_SECONDS` for a lock holder that is about to exit.

    A temporary service without workers does not wait for another such service, which it could use instead.
    """
    deadline = time.monotonic() + GRACE_SECONDS
    while True:
        try:
            return Service(settings, workers=workers, temporary=temporary, **options)
        except ServiceAlreadyRunningError as error:
            holder = error.address
            is_final = holder and (not holder.is_short_lived or (temporary and not workers))
            if is_final or time.monotonic() > deadline:
                raise
        time.sleep(LOCK_POLL_SECONDS)


@contextmanager
def lock_state_directory(settings: Settings, timeout: float = 0) -> Iterator[IO[str]]:
    """Hold the state directory's lock, or raise `ServiceAlreadyRunningError`.

    Waits up to `timeout` seconds for a holder that has no address, such as a master whose parent was killed.
    """
    deadline = time.monotonic() + timeout
    with (settings.ensure_directory() / "service.lock").open("a+") as lock:
        while True:
            try:
                _acquire_lock(lock, settings.home)
                break
            except ServiceAlreadyRunningError as error:
                if error.address or time.monotonic() >= deadline:
                    raise
            time.sleep(LOCK_POLL_SECONDS)
        yield lock


def find_running_service(settings: Settings) -> ServiceAddress | None:
    """Return the address of the service on the state directory, or None if none is running."""
    try:
        with lock_state_directory(settings):
            return None
    except ServiceAlreadyRunningError as error:
        return error.address


def _acquire_lock(lock: IO[str], home: Path) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        lock.seek(0)
        try:
            address = ServiceAddress(*json.load(lock))
            os.kill(address.pid, 0)
        except (ValueError, ProcessLookupError):
            raise ServiceAlreadyRunningError(home, None) from error
        raise ServiceAlreadyRunningError(home, address) from error
    lock.truncate(0)


def _create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise NasmithError(f"cannot listen on {host}:{port}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
