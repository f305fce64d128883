"""Parameter types and helper functions shared by the routes."""

from collections.abc import Sequence
from typing import IO, Annotated, cast

from anyio import to_thread
from fastapi import Depends, Query, Request

from nasmith.schemas.trial import PENDING_STATES, Trial, split_trial_id
from nasmith_master.errors import NotFoundError, PayloadTooLargeError
from nasmith_master.jobs.manager import Master

ALLOW_WORKERS = {"x-allow-worker-token": True}
"""As a route's `openapi_extra`, authorizes the worker token for that route. `Authenticator` enforces it."""


async def _get_master(request: Request) -> Master:
    return cast(Master, request.app.state.master)


MasterDep = Annotated[Master, Depends(_get_master)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Cursor = Annotated[int | None, Query(ge=0, lt=2**31, description="The `next` of the previous page.")]


def parse_trial_id(trial_id: str) -> tuple[str, int]:
    """Return the job id and the trial number. Raises a 404 error if `trial_id` is malformed."""
    job_id, number = split_trial_id(trial_id)
    if number is None:
        raise NotFoundError(f"there is no trial {trial_id!r:.60}")
    return job_id, number


async def receive_upload(request: Request, file: IO[bytes]) -> None:
    """Stream the body of `request` into `file`. Raises `PayloadTooLargeError` at the upload limit."""
    max_bytes = request.app.state.max_upload_bytes
    async for chunk in request.stream():
        if file.tell() + len(chunk) > max_bytes:
            raise PayloadTooLargeError(f"the upload exceeds NASMITH_MAX_UPLOAD_GB ({max_bytes / 1e9:g} GB)")
        await to_thread.run_sync(file.write, chunk)
    file.flush()


def add_progress(master: Master, trials: Sequence[Trial]) -> list[Trial]:
    """Return `trials` with the `progress` of the pending ones, which `master` holds only in memory."""
    return [
        trial.model_copy(update={"progress": master.get_runner(trial.job).get_trial_progress(trial.number)})
        if trial.state in PENDING_STATES
        else trial
        for trial in trials
    ]
