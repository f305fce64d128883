"""Routes with which workers upload and download a trial's checkpoints, weights and exports."""

from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Header, Request, Response
from fastapi.responses import FileResponse

from nasmith.schemas.fields import Page
from nasmith.schemas.trial import FileType, Trial
from nasmith_master.errors import ConflictError
from nasmith_master.jobs.trial_weights import prune_weights
from nasmith_master.routes.dependencies import ALLOW_WORKERS, MasterDep, parse_trial_id, receive_upload

router = APIRouter(prefix="/v1", tags=["controller"])

FILE_PATH = "/trials/{trial_id}/files/{kind}"
NO_FILE = {"description": "The file does not exist."}


@router.get("/jobs/{job_id}/weights", openapi_extra=ALLOW_WORKERS)
def list_weights(job_id: str, master: MasterDep) -> Page[Trial]:
    """List the search trials whose weights are stored, by descending validation score."""
    return Page(items=list(prune_weights(master.artifacts, master.store, master.get_job(job_id))))


@router.put(FILE_PATH, status_code=204, response_class=Response, openapi_extra=ALLOW_WORKERS)
async def upload_file(
    trial_id: str, kind: FileType, lease: Annotated[str, Header()], request: Request, master: MasterDep
) -> None:
    """Store a checkpoint or a result file of a leased trial."""
    job_id, number = parse_trial_id(trial_id)
    runner = await to_thread.run_sync(master.get_runner, job_id)
    trial = await to_thread.run_sync(runner.get_pending_trial, number, lease)
    if trial.role == "search" and kind != "weights":
        raise ConflictError(f"trial {trial_id} is a search trial, which cannot store a file of type {kind}")
    with master.artifacts.open_temporary_file(trial.job) as file:
        await receive_upload(request, file)
        await to_thread.run_sync(runner.get_pending_trial, number, lease)  # the lease may have expired
        await to_thread.run_sync(master.artifacts.commit_file, file, master.artifacts.get_path(trial, kind))


@router.get(FILE_PATH, response_class=FileResponse, responses={204: NO_FILE}, openapi_extra=ALLOW_WORKERS)
def download_file(trial_id: str, kind: FileType, master: MasterDep) -> Response:
    """Download a trial's checkpoint or result file."""
    path = master.artifacts.get_path(master.store.get_trial(*parse_trial_id(trial_id)), kind)
    return FileResponse(path) if path.is_file() else Response(status_code=204)
