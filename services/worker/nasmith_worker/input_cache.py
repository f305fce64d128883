"""Loads a job's data and files on this node: from its cache, from a mount, or from the master."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from nasmith.client.worker import WorkerClient
from nasmith.data import archive
from nasmith.data.cache import DiskCache
from nasmith.data.dataset import Dataset
from nasmith.data.files import scan_files
from nasmith.data.prepare import CACHE_VERSION, open_cached_dataset, prepare
from nasmith.errors import DataError
from nasmith.jobs.views import get_input_paths
from nasmith.models import pretrained
from nasmith.schemas.job import Job
from nasmith.settings import Settings
from nasmith.utils.heartbeat import Progress


class DataChangedError(DataError):
    """The dataset no longer has the fingerprint that the job stored, so a retry cannot succeed."""


class InputCache:
    def __init__(self, client: WorkerClient) -> None:
        self._client, settings = client, Settings.load()
        self._directory, self._max_bytes = settings.ensure_directory("cache"), int(settings.cache_gb * 1e9)

    def load(self, job: Job, progress: Progress) -> Dataset:
        """Return the dataset of `job`, and make the files that its space names readable on this node."""
        for name, path in get_input_paths(job.spec).items():
            if name != "data":
                pretrained.LOCAL_WEIGHT_PATHS[str(path)] = self._get_local_file(job, name, path, progress)
        fingerprint = job.data.fingerprint if job.data else None
        cached_dataset = open_cached_dataset(self._directory, fingerprint) if fingerprint else None
        dataset = cached_dataset or self._prepare_dataset(job, fingerprint, progress)
        if fingerprint and dataset.summary.fingerprint != fingerprint:
            raise DataChangedError("the data has changed since the job started")
        return dataset

    def _prepare_dataset(self, job: Job, fingerprint: str | None, progress: Progress) -> Dataset:
        """Decode the data of `job` from local files or a download. `fingerprint` is the stored one."""
        spec = job.spec.data
        assert spec
        decode = partial(
            prepare,
            cache=self._directory,
            progress=lambda done_count, total_count: progress(done_count / max(1, total_count)),
            cap_bytes=self._max_bytes,
            fingerprint=fingerprint,
        )
        if not spec.path or not (version := self._get_version_to_download(job, "data", Path(spec.path))):
            return decode(spec, roots=[Path(root) for root in job.data_roots])

        def write_reference(directory: Path) -> None:
            """Write a cache entry that holds only the fingerprint under which the decoded data is cached."""
            self._download_input(job, "data", copy_directory := directory / "copy", progress)
            dataset = decode(spec.model_copy(update={"path": str(copy_directory)}), roots=[copy_directory])
            shutil.rmtree(copy_directory)
            (directory / "fingerprint").write_text(dataset.summary.fingerprint)

        key = _compute_key(version, spec.model_dump_json(), fingerprint or str(CACHE_VERSION))
        return DiskCache(self._directory, self._open_reference).build(
            key, write_reference, lambda: progress(0)
        )

    def _open_reference(self, directory: Path) -> Dataset | None:
        with suppress(FileNotFoundError):
            return open_cached_dataset(self._directory, (directory / "fingerprint").read_text())
        return None

    def _get_local_file(self, job: Job, name: str, path: Path, progress: Progress) -> Path:
        """Return `path` if this node has the input `name` there, or else the path of a downloaded copy."""
        if not (version := self._get_version_to_download(job, name, path)):
            return path
        cache = DiskCache(self._directory, lambda directory: next(directory.glob("*"), None))
        download = partial(self._download_input, job, name, progress=progress)
        return cache.build(_compute_key(version, str(path)), download, lambda: progress(0))

    def _get_version_to_download(self, job: Job, name: str, path: Path) -> str | None:
        """Return the master's version of the input `name`, or None if this node has it at `path`."""
        if self._client.is_loopback and path.exists():
            return None
        version = self._client.get_input_version(job.id, name)
        with suppress(DataError):
            if (
                archive.compute_listing_version(scan_files(path, [Path(root) for root in job.data_roots]))
                == version
            ):
                return None
        return version

    def _download_input(self, job: Job, name: str, directory: Path, progress: Progress) -> None:
        def iterate_chunks() -> Iterator[bytes]:
            for chunk in self._client.stream_input(job.id, name):
                progress(0)
                yield chunk

        archive.unpack_stream(iterate_chunks(), directory)


def _compute_key(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
