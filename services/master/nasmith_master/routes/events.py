"""A job's server-sent events."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Header
from fastapi.responses import StreamingResponse
from fastapi.sse import EventSourceResponse, format_sse_event

from nasmith.schemas.trial import PENDING_STATES, Trial
from nasmith_master.jobs.manager import Master
from nasmith_master.jobs.runner import Runner
from nasmith_master.routes.dependencies import MasterDep

router = APIRouter(tags=["jobs"])

DEBOUNCE_SECONDS = 0.05
"""Changes within this interval are merged into one `job` event."""

LastEventId = Annotated[int, Header(ge=0, lt=2**31)]


# The route returns a response and is no generator: FastAPI sends a generator's events one at a time through
# two queues, which is far slower than one write for each batch when a large job is replayed.
@router.get("/v1/jobs/{job_id}/events", response_class=StreamingResponse)
def stream_events(job_id: str, master: MasterDep, last_event_id: LastEventId = 0) -> EventSourceResponse:
    """Send a `trial` event for each finished trial, and a `job` event on each change and every second.

    The stream closes when the job has finished. Send `Last-Event-ID` to skip trials already received.
    """
    events = _generate_events(master, master.get_runner(job_id), last_event_id)
    return EventSourceResponse(events, headers={"Cache-Control": "no-store"})


async def _generate_events(master: Master, runner: Runner, last_sequence: int) -> AsyncIterator[bytes]:
    """Yield the encoded events of the job and of its trials with a sequence number above `last_sequence`.

    The job is read from `runner`, which keeps its last state even after the job is deleted.
    """
    loop, changed = asyncio.get_running_loop(), asyncio.Event()

    def notify_stream() -> None:
        if not changed.is_set():
            with suppress(RuntimeError):  # the loop is closed at shutdown
                loop.call_soon_threadsafe(changed.set)

    runner.listeners.add(notify_stream)
    try:
        while not master.shutdown_event.is_set():
            changed.clear()
            # The job is read before the trials, so that the last trial is not missed.
            job = master.add_live_status(runner.job)
            finished_count = sum(job.trials.values()) - job.count_trials(*PENDING_STATES)
            while last_sequence < finished_count and (
                trials := await to_thread.run_sync(master.store.list_finished_trials, job.id, last_sequence)
            ):
                last_sequence = trials[-1].sequence or last_sequence + len(trials)
                yield b"".join(map(_format_trial_event, trials))
            yield format_sse_event(event="job", data_str=job.model_dump_json())
            if job.finished:
                return
            with suppress(TimeoutError):
                # Deadlines fall on whole seconds, so one event loop iteration serves all idle streams.
                async with asyncio.timeout_at(round(loop.time()) + 1):
                    await changed.wait()
                    await asyncio.sleep(DEBOUNCE_SECONDS)
    finally:
        runner.listeners.discard(notify_stream)


def _format_trial_event(trial: Trial) -> bytes:
    public_json = trial.model_dump_json(include=set(Trial.model_fields))
    return format_sse_event(event="trial", data_str=public_json, id=str(trial.sequence))
