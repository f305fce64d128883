"""Submits, controls and reads jobs."""

from typing import Literal

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse

from nasmith.schemas.fields import Page
from nasmith.schemas.job import Job
from nasmith.schemas.job_spec import JobSpec
from nasmith.schemas.trial import Enqueue, Probabilities, Trial, TrialState
from nasmith_master.errors import ConflictError, NotFoundError
from nasmith_master.routes.dependencies import ALLOW_WORKERS, Cursor, Limit, MasterDep, add_progress

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

CostName = Literal["params", "macs", "latency_ms"]


@router.post("", status_code=201)
def submit_job(spec: JobSpec, master: MasterDep) -> Job:
    """Create and start a job."""
    return master.submit(spec)


@router.get("")
def list_jobs(master: MasterDep, cursor: Cursor = None, limit: Limit = 100) -> Page[Job]:
    """List the jobs, newest first."""
    rows = master.store.list_jobs(cursor, limit + 1)
    items = [master.add_live_status(job) for _, job in rows[:limit]]
    return Page(items=items, next=str(rows[limit - 1][0]) if len(rows) > limit else None)


@router.get("/{job_id}", openapi_extra=ALLOW_WORKERS)
def get_job(job_id: str, master: MasterDep) -> Job:
    """Return a job's settings, progress and result."""
    return master.get_job(job_id)


@router.delete("/{job_id}", status_code=204, response_class=Response)
def delete_job(job_id: str, master: MasterDep) -> None:
    """Delete a finished job with its trials and trained models."""
    master.delete(job_id)


@router.post("/{job_id}/pause")
def pause_job(job_id: str, master: MasterDep) -> Job:
    """Stop the job's clock and lease no more trials. Running trials continue until they finish."""
    master.get_runner(job_id).pause()
    return master.get_job(job_id)


@router.post("/{job_id}/resume")
def resume_job(job_id: str, master: MasterDep) -> Job:
    """Resume a paused job."""
    master.get_runner(job_id).resume()
    return master.get_job(job_id)


@router.post("/{job_id}/cancel")
def cancel_job(job_id: str, master: MasterDep) -> Job:
    """Cancel the job and its running trials. Existing results are kept."""
    master.get_runner(job_id).cancel()
    return master.get_job(job_id)


@router.get("/{job_id}/trials", openapi_extra=ALLOW_WORKERS)
def list_trials(
    job_id: str, master: MasterDep, cursor: Cursor = None, limit: Limit = 100, state: TrialState | None = None
) -> Page[Trial]:
    """List the job's trials, oldest first."""
    trials = master.store.list_trials(master.get_job(job_id).id, cursor or 0, limit + 1, state)
    items = add_progress(master, trials[:limit])
    return Page(items=items, next=str(items[-1].number) if len(trials) > limit else None)


@router.post("/{job_id}/trials", status_code=201, responses={200: {"description": "The trial exists."}})
def enqueue_trial(job_id: str, body: Enqueue, master: MasterDep, response: Response) -> Trial:
    """Queue an architecture ahead of the agent's proposals. It counts against the budget."""
    trial, is_created = master.get_runner(job_id).enqueue(body.encoding)
    response.status_code = 201 if is_created else 200
    return trial


@router.get("/{job_id}/best", openapi_extra=ALLOW_WORKERS)
def list_best_trials(job_id: str, master: MasterDep, k: Limit = 10, task: str | None = None) -> Page[Trial]:
    """List the `k` best architectures by level and then reward, each at its highest completed level."""
    job = master.get_job(job_id)
    return Page(items=list(master.store.list_best_trials(job.id, k, _resolve_task(job, task))))


@router.get("/{job_id}/probabilities")
def get_probabilities(job_id: str, master: MasterDep) -> Probabilities:
    """Return the history of a supernet's block probabilities for each task."""
    if not (job := master.get_job(job_id)).spec.supernet:
        raise ConflictError(f"job {job.id} has no supernet")
    return master.store.get_probabilities(job.id)


@router.get("/{job_id}/finals", openapi_extra=ALLOW_WORKERS)
def list_final_trials(job_id: str, master: MasterDep) -> Page[Trial]:
    """List the trials of final training: the winner, then its baselines."""
    return Page(items=add_progress(master, master.store.list_final_trials(master.get_job(job_id).id)))


@router.get("/{job_id}/pareto")
def get_pareto_front(job_id: str, master: MasterDep, cost: CostName = "params") -> Page[Trial]:
    """List the trials whose reward exceeds that of every trial with a lower `cost`, by ascending cost."""
    job = master.get_job(job_id)
    return Page(items=list(master.store.get_pareto_front(job.id, cost, _resolve_task(job, None))))


@router.get("/{job_id}/export", response_class=FileResponse)
def get_export(job_id: str, master: MasterDep, model: str | None = None, task: str | None = None) -> Response:
    """Download a zip archive of the model with the label `model`, by default the one the job delivers."""
    job = master.get_job(job_id)
    task = _resolve_task(job, task)
    comparison = job.get_comparison(task)
    label = model or (comparison.delivered if comparison else "winner")
    by_id = {t.id: t for t in master.store.list_final_trials(job.id) if t.task in (None, task)}
    by_label = {trial.label or "": trial for trial in by_id.values() if trial.state == "completed"}
    if comparison:  # the result says whether a continuation replaced its parent
        by_label |= {m.label: by_id[m.trial] for m in comparison.models}
    by_label |= {t.note["same_as"]: t for t in by_label.values() if t.note and "same_as" in t.note}
    if trial := by_label.get(label.lower()):
        path = master.artifacts.get_path(trial, "export")
        if not path.is_file():
            raise NotFoundError(f"the files of job {job.id} are missing from the service's state directory")
        return FileResponse(path, media_type="application/zip", filename=f"{job.id}.zip")
    if by_label:
        raise NotFoundError(f"job {job.id} has no trained model {label!r:.60}, only {', '.join(by_label)}")
    if not job.finished:
        raise ConflictError(f"job {job.id} is {job.state} and has no trained model yet")
    hint = f"`nasmith train {job.id}` trains its best architecture"
    raise ConflictError(f"job {job.id} has no trained model; {hint}")


def _resolve_task(job: Job, task: str | None) -> str | None:
    """Return `task` in lowercase, or the main task of `job` if `task` is empty."""
    if task and job.tasks and task.lower() not in job.tasks:
        raise NotFoundError(f"job {job.id} has no task {task!r:.60}, only {', '.join(job.tasks)}")
    return task.lower() if task else next(iter(job.tasks), None)
