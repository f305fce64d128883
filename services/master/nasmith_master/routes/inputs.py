"""Serves a job's dataset and input files to nodes that cannot read them from their file system."""

from pathlib import Path

from fastapi import APIRouter
from fastapi.responses import StreamingResponse

from nasmith.data import archive
from nasmith.data.files import DataFile, scan_files
from nasmith.jobs.views import get_input_paths
from nasmith.schemas.job import Job
from nasmith.schemas.worker import InputVersion
from nasmith_master.errors import ConflictError, NotFoundError
from nasmith_master.routes.dependencies import ALLOW_WORKERS, MasterDep

router = APIRouter(prefix="/v1/jobs/{job_id}/inputs/{name}", tags=["controller"])


@router.get("", response_class=StreamingResponse, openapi_extra=ALLOW_WORKERS)
def stream_input(job_id: str, name: str, master: MasterDep) -> StreamingResponse:
    """Stream a tar archive of the input `name`: `data`, or a setting of the space that names a file."""
    input_files = _list_input_files(master.get_job(job_id), name)
    return StreamingResponse(archive.stream_tar(input_files), media_type="application/x-tar")


@router.get("/version", openapi_extra=ALLOW_WORKERS)
def get_input_version(job_id: str, name: str, master: MasterDep) -> InputVersion:
    """Return a fingerprint that changes whenever the files of the input `name` change."""
    return InputVersion(
        version=archive.compute_listing_version(_list_input_files(master.get_job(job_id), name))
    )


def _list_input_files(job: Job, name: str) -> list[DataFile]:
    if job.finished:
        raise ConflictError(f"job {job.id} is {job.state}, so its inputs are no longer served")
    if not (path := get_input_paths(job.spec).get(name)):
        raise NotFoundError(f"job {job.id} has no input {name!r:.60}")
    return scan_files(path, [Path(root) for root in job.data_roots])
