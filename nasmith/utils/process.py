"""Stops a child process when its parent exits, even if the parent is killed."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable

GRACE_SECONDS = 10


def block_sigint() -> None:
    """Block SIGINT, which reaches the whole process group, so the parent can stop its children in order."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})


def exit_with_parent() -> None:
    """Exit when the parent does. A `multiprocessing` child would otherwise wait for work forever."""

    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait_for_parent, name="parent-monitor", daemon=True).start()


def stop_on_parent_exit(stop: Callable[[], None]) -> None:
    """Call `stop` when the parent's exit closes standard input, and exit `GRACE_SECONDS` later."""

    def wait_for_parent() -> None:
        while os.read(0, 1024):
            pass
        stop()
        time.sleep(GRACE_SECONDS)
        os._exit(1)

    threading.Thread(target=wait_for_parent, name="parent-monitor", daemon=True).start()
