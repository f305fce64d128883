"""Lists, uploads and deletes datasets."""

import re
import shutil
import tempfile
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Request, Response
from fastapi import Path as PathParameter
from fastapi.concurrency import run_in_threadpool

from nasmith.data.archive import unpack_archive
from nasmith.data.files import MAX_FILES
from nasmith.errors import DataError
from nasmith.schemas.data import NAME_PATTERN, NAMED_DATASETS
from nasmith.schemas.fields import Page
from nasmith.schemas.service import DatasetInfo
from nasmith_master.errors import ConflictError, NotFoundError
from nasmith_master.routes.dependencies import MasterDep, receive_upload

router = APIRouter(prefix="/v1/datasets", tags=["datasets"])

DatasetName = Annotated[str, PathParameter(pattern=NAME_PATTERN)]


@router.get("")
def list_datasets(master: MasterDep) -> Page[DatasetInfo]:
    """List the public datasets and the uploaded ones."""
    uploads = sorted(
        path.name for path in master.upload_directory.iterdir() if re.fullmatch(NAME_PATTERN, path.name)
    )
    public = [DatasetInfo(name=name, source="public") for name in NAMED_DATASETS]
    return Page(items=[*public, *(DatasetInfo(name=name, source="upload") for name in uploads)])


@router.put("/{name}", status_code=201)
async def upload_dataset(name: DatasetName, request: Request, master: MasterDep) -> DatasetInfo:
    """Store a dataset under `name`. The body is a tar or zip archive of the dataset's directory."""
    directory, max_bytes = master.upload_directory / name, request.app.state.max_upload_bytes
    if name in NAMED_DATASETS or directory.exists():
        raise ConflictError(f"there is already a dataset {name!r}")
    try:
        with tempfile.NamedTemporaryFile(dir=master.upload_directory, prefix=".") as file:
            await receive_upload(request, file)
            path = Path(file.name)
            await run_in_threadpool(unpack_archive, path, directory, max_bytes=max_bytes, max_files=MAX_FILES)
    except OSError as error:
        raise DataError(f"the service could not store the upload: {error.strerror}") from error
    return DatasetInfo(name=name, source="upload")


@router.delete("/{name}", status_code=204, response_class=Response)
def delete_dataset(name: DatasetName, master: MasterDep) -> None:
    """Delete an uploaded dataset that no unfinished job uses."""
    directory = master.upload_directory / name
    if not directory.is_dir():
        raise NotFoundError(f"there is no uploaded dataset {name!r}")
    for job in master.store.list_unfinished_jobs():
        if job.spec.data and Path(job.spec.data.path or "").is_relative_to(directory):
            raise ConflictError(f"job {job.id} still needs the dataset {name!r}")
    # The directory is renamed before it is deleted, so a crash cannot leave a partial dataset under `name`.
    with tempfile.TemporaryDirectory(dir=master.upload_directory, prefix=".") as temporary_directory:
        shutil.move(directory, temporary_directory)
