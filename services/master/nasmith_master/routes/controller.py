"""Routes that only the controller and its workers call."""

import asyncio

from fastapi import APIRouter

from nasmith.schemas.job import Job
from nasmith.schemas.worker import Poll, PollResponse, StageReport
from nasmith_master.routes.dependencies import ALLOW_WORKERS, MasterDep

router = APIRouter(prefix="/v1", tags=["controller"])

CHECK_INTERVAL_SECONDS = 0.02
MAX_CHECK_COUNT = 100


@router.post("/work", openapi_extra=ALLOW_WORKERS)
async def poll_work(poll: Poll, master: MasterDep) -> PollResponse:
    """Return the jobs that need workers, once `version` is out of date or two seconds have passed."""
    master.update_pool(poll.pool)
    for _ in range(MAX_CHECK_COUNT):
        await asyncio.sleep(CHECK_INTERVAL_SECONDS)  # before the check, to limit a busy master's poll rate
        if master.version != poll.version or master.shutdown_event.is_set():
            break
    return PollResponse(version=master.version, jobs=master.list_schedulable_jobs())


@router.post("/jobs/{job_id}/stage", openapi_extra=ALLOW_WORKERS)
def report_stage(job_id: str, report: StageReport, master: MasterDep) -> Job:
    """Report the status or the result of the single-worker stage that the job is in."""
    runner = master.get_runner(job_id)
    if report.samples and runner.job.state == "preparing":
        master.artifacts.save_samples(runner.job.id, report.samples)
    runner.apply_report(report, max(1, master.get_worker_count(runner.job)))
    return master.get_job(job_id)
