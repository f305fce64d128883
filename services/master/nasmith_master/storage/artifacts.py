"""Stores the files that workers upload: checkpoints, weights, exports and sample images."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from nasmith.schemas.trial import FileType, Trial
from nasmith.schemas.worker import SAMPLES_ADAPTER, Sample


class ArtifactStore:
    """Keeps each file at `directory/JOB_ID/TRIAL_NUMBER.FILE_TYPE`. Number 0 denotes the job's dataset."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def get_path(self, trial: Trial, file_type: FileType) -> Path:
        return self._build_path(trial.job, trial.number, file_type)

    @contextmanager
    def open_temporary_file(self, job_id: str) -> Iterator[IO[bytes]]:
        """Yield a file in the job's directory, which is deleted on exit unless `commit_file` renamed it."""
        (directory := self._directory / job_id).mkdir(exist_ok=True)
        with suppress(FileNotFoundError), tempfile.NamedTemporaryFile(dir=directory, suffix=".part") as file:
            yield file

    def commit_file(self, file: IO[bytes], path: Path) -> None:
        """Flush the temporary `file` to disk, and atomically rename it to `path`."""
        file.flush()
        os.fsync(file.fileno())
        Path(file.name).replace(path)

    def save_samples(self, job_id: str, samples: list[Sample]) -> None:
        """Store `samples` as the sample images of the job's dataset."""
        with self.open_temporary_file(job_id) as file:
            file.write(SAMPLES_ADAPTER.dump_json(samples))
            self.commit_file(file, self._build_path(job_id, 0, "samples"))

    def load_samples(self, job_id: str, trial_number: int = 0) -> list[Sample]:
        """Return the sample predictions of a trial, or the dataset's samples if `trial_number` is 0."""
        path = self._build_path(job_id, trial_number, "samples")
        return SAMPLES_ADAPTER.validate_json(path.read_bytes()) if path.exists() else []

    def list_trial_numbers(self, job_id: str, file_type: FileType) -> list[int]:
        """Return the numbers of the job's trials that have a file of `file_type`, in ascending order."""
        return sorted(int(path.stem) for path in (self._directory / job_id).glob(f"*.{file_type}"))

    def delete_intermediate_files(self, job_id: str) -> None:
        """Delete all files of the job except its exports and samples."""
        for path in (self._directory / job_id).glob("*"):
            if path.suffix not in (".export", ".samples"):
                path.unlink(missing_ok=True)

    def delete_job_files(self, job_id: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self._directory / job_id)

    def _build_path(self, job_id: str, trial_number: int, file_type: FileType) -> Path:
        return self._directory / job_id / f"{trial_number}.{file_type}"
