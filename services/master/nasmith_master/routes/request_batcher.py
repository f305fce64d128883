"""Handles concurrent requests in batches, with one thread and one commit for each batch."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from anyio import to_thread

RequestT = TypeVar("RequestT")
ResultT = TypeVar("ResultT")
MAX_BATCH_SIZE = 128


class RequestBatcher(Generic[RequestT, ResultT]):
    """Queues requests in the event loop. Waiting in threads would exhaust the pool that all routes share."""

    def __init__(self) -> None:
        self._queue: list[tuple[RequestT, asyncio.Future[ResultT | Exception]]] = []
        self._lock = asyncio.Lock()

    async def submit_request(
        self, request: RequestT, handle_batch: Callable[[list[RequestT]], Sequence[ResultT | Exception]]
    ) -> ResultT:
        """Queue `request` and return its result, or raise the result if it is an exception.

        `handle_batch` runs in a thread, and returns the results of a non-empty prefix of its requests.
        """
        future: asyncio.Future[ResultT | Exception] = asyncio.Future()
        self._queue.append((request, future))
        async with self._lock:
            while not future.done():
                batch = [queued_request for queued_request, _ in self._queue[:MAX_BATCH_SIZE]]
                try:
                    results = await to_thread.run_sync(handle_batch, batch)
                except Exception as error:
                    results = [error] * len(batch)
                for result in results:
                    self._queue.pop(0)[1].set_result(result)
        if isinstance(result := future.result(), Exception):
            raise result
        return result
