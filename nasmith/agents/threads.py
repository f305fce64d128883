"""Limits the agents' numerical libraries to one thread, because they share a machine with training."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from threadpoolctl import ThreadpoolController

# Thread pool sizes are global to the process, so two searches must not set and reset them concurrently.
_LOCK = threading.RLock()


@lru_cache(1)
def _get_controller(is_torch_loaded: bool) -> ThreadpoolController:
    """Return a cached controller. It only sees loaded libraries, so `is_torch_loaded` is the cache key."""
    return ThreadpoolController()


@contextmanager
def use_single_thread() -> Iterator[None]:
    with _LOCK, _get_controller("torch" in sys.modules).limit(limits=1):
        yield
