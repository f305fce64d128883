"""An ordered, cancellable map over a thread pool."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

THREAD_COUNT = min(os.cpu_count() or 1, 8)
_BATCH_SIZE = 64


def map_in_threads(
    function: Callable[[T], R], items: Sequence[T], check_cancelled: Callable[[], None]
) -> Iterator[R]:
    """Yield `function(item)` for each of `items`, in order, holding one batch of results at a time.

    `check_cancelled` is called before each batch, and may raise.
    """
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        for start in range(0, len(items), _BATCH_SIZE):
            check_cancelled()
            yield from pool.map(function, items[start : start + _BATCH_SIZE])
