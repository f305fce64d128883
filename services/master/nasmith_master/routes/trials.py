"""The ask and tell protocol."""

from typing import Any
from weakref import WeakKeyDictionary

from anyio import to_thread
from fastapi import APIRouter, Response

from nasmith.schemas.trial import Ask, Heartbeat, HeartbeatResponse, LeasedTrial, Release, Tell, Trial
from nasmith_master.jobs.manager import Master
from nasmith_master.jobs.runner import Runner
from nasmith_master.routes.dependencies import ALLOW_WORKERS, MasterDep, add_progress, parse_trial_id
from nasmith_master.routes.request_batcher import RequestBatcher
from nasmith_master.storage.rows import StoredTrial

router = APIRouter(prefix="/v1", tags=["trials"])

NO_TRIAL = {"description": "No trial is available. The `Job-State` header tells whether more may follow."}

_ask_batchers = WeakKeyDictionary[Runner, RequestBatcher[float, StoredTrial | None]]()
_tell_batchers = WeakKeyDictionary[Runner, RequestBatcher[tuple[int, Tell], StoredTrial]]()


async def _get_runner(master: Master, job_id: str) -> Runner:
    """Return the job's runner. A finished job's runner is loaded in a thread, because that can block."""
    return master.get_active_runner(job_id) or await to_thread.run_sync(master.get_runner, job_id)


@router.post(
    "/jobs/{job_id}/ask", response_model=LeasedTrial, responses={204: NO_TRIAL}, openapi_extra=ALLOW_WORKERS
)
async def ask_trial(job_id: str, master: MasterDep, body: Ask | None = None) -> Any:
    """Lease a trial."""
    runner = await _get_runner(master, job_id)
    batcher = _ask_batchers.setdefault(runner, RequestBatcher())
    trial = await batcher.submit_request((body or Ask()).lease_seconds, runner.ask)
    return dict(trial) if trial else Response(status_code=204, headers={"Job-State": runner.job.state})


@router.get("/trials/{trial_id}", openapi_extra=ALLOW_WORKERS)
def get_trial(trial_id: str, master: MasterDep) -> Trial:
    """Return a trial's architecture, cost and scores."""
    return add_progress(master, [master.store.get_trial(*parse_trial_id(trial_id))])[0]


@router.post("/trials/{trial_id}/tell", openapi_extra=ALLOW_WORKERS)
async def tell_result(trial_id: str, body: Tell, master: MasterDep) -> Trial:
    """Report a trial's result. A duplicate has no effect and returns 200; a superseded lease returns 409."""
    job_id, number = parse_trial_id(trial_id)
    runner = await _get_runner(master, job_id)
    batcher = _tell_batchers.setdefault(runner, RequestBatcher())
    return await batcher.submit_request((number, body), runner.tell)


@router.post("/trials/{trial_id}/heartbeat", openapi_extra=ALLOW_WORKERS)
def send_heartbeat(trial_id: str, body: Heartbeat, master: MasterDep) -> HeartbeatResponse:
    """Renew a trial's lease."""
    job_id, number = parse_trial_id(trial_id)
    return master.get_runner(job_id).heartbeat(number, body)


@router.post("/trials/{trial_id}/release", openapi_extra=ALLOW_WORKERS)
def release_trial(trial_id: str, body: Release, master: MasterDep) -> Trial:
    """Return a leased trial to the queue, so that another trainer can lease it."""
    job_id, number = parse_trial_id(trial_id)
    return master.get_runner(job_id).release(number, body)
