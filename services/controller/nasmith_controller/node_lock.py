"""The lock with which work on a node takes the cores of several workers, or all of them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class WeightedSemaphore:
    """Grants `capacity` units in order of request, so that a large request is not starved by small ones."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._units, self._turn = threading.Semaphore(capacity), threading.Lock()

    @contextmanager
    def acquire(self, count: int) -> Iterator[None]:
        """Hold `count` units, which must not exceed `capacity`."""
        with self._turn:
            for _ in range(count):
                self._units.acquire()
        try:
            yield
        finally:
            self._units.release(count)
