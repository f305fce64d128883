"""Manages all jobs: their submission and deletion, their runners, and the clock loop."""

import logging
import os
import secrets
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from weakref import WeakValueDictionary

from pydantic import ValidationError
from sqlalchemy.exc import SQLAlchemyError

from nasmith.agents import Candidate
from nasmith.config import format_validation_errors
from nasmith.data import roots
from nasmith.errors import DataError, NasmithError, SpecError
from nasmith.jobs.validation import validate_job_spec
from nasmith.schemas.data import NAMED_DATASETS, DataSpec
from nasmith.schemas.job import Job
from nasmith.schemas.job_spec import AUTO, JobSpec
from nasmith.schemas.worker import PoolInfo
from nasmith.space import create_job_space
from nasmith.storable import check_storable
from nasmith_master.errors import ConflictError, NotFoundError
from nasmith_master.jobs.clock import compute_clock_rates
from nasmith_master.jobs.record import create_trial
from nasmith_master.jobs.runner import Runner
from nasmith_master.jobs.sampler import load_warm_start_results
from nasmith_master.storage.advisory_lock import DatabaseLockedError
from nasmith_master.storage.artifacts import ArtifactStore
from nasmith_master.storage.database import JobStore
from nasmith_master.storage.parsing import parse_job

log = logging.getLogger(__name__)

CLOCK_INTERVAL_SECONDS = 0.1
POOL_TIMEOUT_SECONDS = 5.0
"""A controller that has not polled for this long counts as disconnected."""


class Master:
    """Owns one `Runner` per unfinished job. Thread-safe."""

    def __init__(
        self, store: JobStore, data_roots: Sequence[Path], upload_root: Path, model_root: Path
    ) -> None:
        """`upload_root` holds uploaded datasets, and `model_root` the trials' checkpoints and exports."""
        self.store, self.data_roots = store, [root.resolve() for root in data_roots]
        self.upload_directory, self.artifacts = upload_root, ArtifactStore(model_root)
        self.shutdown_event = threading.Event()
        self.version = secrets.token_hex(8)
        """Changes whenever a job or a trial does."""
        self._last_poll: tuple[PoolInfo | None, float] = (None, 0.0)
        self._lock = threading.Lock()
        self._active_runners: dict[str, Runner] = {}
        # A finished job can still receive a late tell, so it too must have at most one runner.
        self._finished_runners: WeakValueDictionary[str, Runner] = WeakValueDictionary()
        self._needs_reload = False
        """Whether a submission raised an error although it may have been committed."""
        self._load_unfinished_jobs()

    @property
    def pool(self) -> PoolInfo | None:
        """The controller's pool, or None if no controller is connected."""
        pool, polled_at = self._last_poll
        return pool if time.monotonic() - polled_at < POOL_TIMEOUT_SECONDS else None

    def update_pool(self, pool: PoolInfo) -> None:
        self._last_poll = (pool, time.monotonic())

    def get_worker_count(self, job: Job) -> int:
        return pool.count_job_workers(job) if (pool := self.pool) else 0

    def submit(self, spec: JobSpec) -> Job:
        """Validate `spec`, store it as a new job and start the job's runner."""
        if spec.warm_start and spec.space.name == AUTO:
            with suppress(NotFoundError):  # reported below
                earlier_name = self.store.get_job(spec.warm_start).spec.space.name
                spec = spec.model_copy(update={"space": spec.space.model_copy(update={"name": earlier_name})})
        spec = validate_job_spec(spec)
        name, data_roots = spec.space.name, self.data_roots
        if spec.data:
            name = spec.data.name or Path(spec.data.path or "").name or name
            data, data_roots = self._resolve_data(spec.data)
            spec = spec.model_copy(update={"data": data})
        space = create_job_space(spec)
        for setting in space.file_settings:
            if path := spec.space.settings.get(setting):
                resolved = {setting: str(roots.resolve_data_path(path, self.data_roots))}
                spec = spec.model_copy(update={"space": spec.space.model_copy(update=resolved)})
        queue = {space.key(encoding): encoding for encoding in spec.queue}
        if len(queue) > (spec.budget.trials or len(queue)):
            raise SpecError(f"queue: {len(queue)} architectures exceed budget.trials={spec.budget.trials}")
        warm_start = load_warm_start_results(self.store, spec.warm_start, space) if spec.warm_start else []
        job = Job(
            id=secrets.token_hex(5),
            name=spec.name or name,
            state="running" if spec.external else "preparing",
            spec=spec,
            created_at=datetime.now(UTC),
            trials={"queued": len(queue)} if queue else {},
            sampled=len(queue),
            data_roots=[] if spec.external else [str(root) for root in data_roots],
        )
        # Resolving adds values that the request did not have, such as a symbolic link's target.
        check_storable(row := job.model_dump())
        try:
            parse_job(row)
        except ValidationError as error:
            raise SpecError(format_validation_errors(error.errors())) from error
        queued = [create_trial(job, n, Candidate(queue[key], key)) for n, key in enumerate(queue, 1)]
        with self._lock:
            needed_reload, self._needs_reload = self._needs_reload, True
            self.store.create_job(job, queued, warm_start)
            self._active_runners[job.id], self._needs_reload = self._create_runner(job), needed_reload
        self._update_version()
        return self.add_live_status(job)

    def delete(self, job_id: str) -> None:
        """Delete a finished job. Its files are deleted first, so an interrupted call can be repeated."""
        job = self.get_job(job_id)
        if not job.finished:
            raise ConflictError(f"job {job.id} is {job.state}; cancel it before you delete it")
        with self._lock:
            self.artifacts.delete_job_files(job.id)
            self.store.delete_job(job.id)
            self._active_runners.pop(job.id, None)
            self._finished_runners.pop(job.id, None)

    def get_active_runner(self, job_id: str) -> Runner | None:
        """Return the runner of an unfinished job, or None. Never blocks."""
        return self._active_runners.get(job_id)

    def get_runner(self, job_id: str) -> Runner:
        """Return the runner of job `job_id`. For a finished job, this may read the database."""
        if runner := self._active_runners.get(job_id):
            return runner
        with self._lock:
            runner = self._active_runners.get(job_id) or self._finished_runners.get(job_id)
            if runner is None:
                runner = self._finished_runners[job_id] = self._create_runner(self.store.get_job(job_id))
            return runner

    def get_job(self, job_id: str) -> Job:
        runner = self._active_runners.get(job_id)
        return self.add_live_status(runner.job if runner else self.store.get_job(job_id))

    def add_live_status(self, job: Job) -> Job:
        """Return the stored `job` with the current clock and status, which are kept only in memory."""
        if runner := self._active_runners.get(job.id):
            job = runner.job
        resource = self._describe_missing_resource(job) if _is_schedulable(job) else None
        return job.model_copy(update={"status": f"waiting for {resource}"}) if resource else job

    def list_unfinished_jobs(self) -> list[Job]:
        """Return the unfinished jobs, oldest first."""
        return [job for runner in list(self._active_runners.values()) if not (job := runner.job).finished]

    def list_schedulable_jobs(self) -> list[Job]:
        """Return the jobs that need the controller's workers, oldest first."""
        return [job for job in self.list_unfinished_jobs() if _is_schedulable(job)]

    def run_clock(self) -> None:
        """Advance the clocks of all active jobs until `shutdown_event` is set."""
        previous = time.monotonic()
        while not self.shutdown_event.wait(CLOCK_INTERVAL_SECONDS):
            now = time.monotonic()
            if int(now) != int(previous):
                self.check_database()
            self._advance_clocks(now - previous)
            previous = now

    def _advance_clocks(self, seconds: float) -> None:
        runners, pool = dict(self._active_runners), self.pool or PoolInfo()
        rates = compute_clock_rates([runner.get_worker_usage(pool) for runner in runners.values()])
        has_failed = False
        for (job_id, runner), rate in zip(runners.items(), rates, strict=True):
            try:
                runner.advance_clock(seconds, rate=rate)
                if runner.job.finished:
                    self._deactivate_job(job_id)
            except Exception as error:
                log.exception("job %s: could not update it: %s", job_id, getattr(error, "orig", error))
                has_failed = True
        if has_failed:
            self.shutdown_event.wait(1)

    def _describe_missing_resource(self, job: Job) -> str | None:
        """Return what `job` is waiting for, or None if it has or can get a worker."""
        if not (pool := self.pool):
            return "a controller and its workers"
        if not (worker_count := pool.count_job_workers(job)):
            if pool.workers:
                return f"a GPU, which none of the {pool.workers} workers has"
            return f"a worker, as {pool.problem}" if pool.problem else "a worker"
        if job.status or job.count_trials("running"):
            return None
        usages = (r.get_worker_usage(pool) for key, r in dict(self._active_runners).items() if key != job.id)
        held_count = sum(usage.held_count for usage in usages if usage.device == pool.get_job_device(job))
        return "a free worker, as other jobs have them all" if held_count >= worker_count else None

    def _load_unfinished_jobs(self) -> None:
        """Start a runner for each unfinished job in the database that has none."""
        with self._lock:
            for job in self.store.list_unfinished_jobs():
                if job.id not in self._active_runners:
                    self._start_runner(job)
            self._needs_reload = False
        self._update_version()

    def _create_runner(self, job: Job) -> Runner:
        return Runner(self.store, job, self._update_version)

    def _start_runner(self, job: Job) -> None:
        """Make `job` active, or store its failure if its row or that of a pending trial is invalid."""
        if job.finished:
            self.store.fail_job(job.id, job.error)
            return
        try:
            self._active_runners[job.id] = self._finished_runners.get(job.id) or self._create_runner(job)
        except NasmithError as error:
            self.store.fail_job(job.id, str(error))

    def check_database(self) -> None:
        """Recover from a database outage: renew the advisory lock, and load jobs that may be missing."""
        try:
            if self.store.advisory_lock:
                self.store.advisory_lock.renew()
            if self._needs_reload:
                self._load_unfinished_jobs()
        except DatabaseLockedError as error:
            log.error("%s", error)
            os._exit(1)  # another master holds the lock, so this one must not write again
        except SQLAlchemyError as error:
            log.exception("database: %s", getattr(error, "orig", error))

    def _deactivate_job(self, job_id: str) -> None:
        with self._lock:
            if runner := self._active_runners.pop(job_id, None):
                self._finished_runners[job_id] = runner
                self.artifacts.delete_intermediate_files(job_id)

    def _update_version(self) -> None:
        self.version = secrets.token_hex(8)

    def _resolve_data(self, data: DataSpec) -> tuple[DataSpec, list[Path]]:
        """Return `data` with an absolute path, unless it is public, and the directories its job may read."""
        if data.name in NAMED_DATASETS:
            return data, []
        allowed_roots = [*self.data_roots, self.upload_directory]
        if data.name and not (self.upload_directory / data.name).is_dir():
            public_names = ", ".join(NAMED_DATASETS)
            raise DataError(f"data.name: {data.name!r} is neither uploaded nor one of {public_names}")
        if data.path and not self.data_roots and not Path(data.path).is_relative_to(self.upload_directory):
            raise DataError("data.path: the service has no data root; set --data-root, or upload the data")
        path = (
            self.upload_directory / data.name
            if data.name
            else roots.resolve_data_path(data.path or "", allowed_roots)
        )
        return data.model_copy(update={"name": None, "path": str(path)}), allowed_roots


def _is_schedulable(job: Job) -> bool:
    return not (job.finished or job.state == "paused" or job.spec.external)
