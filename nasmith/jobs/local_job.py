"""A job resolved in this process, for training without a service."""

from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from nasmith.data.mirroring.decision import resolve_job_mirroring
from nasmith.data.prepare import prepare
from nasmith.errors import SpecError
from nasmith.jobs.defaults import resolve_job_defaults
from nasmith.jobs.validation import validate_job_spec
from nasmith.jobs.views import get_task_view
from nasmith.schemas.cost import Cost
from nasmith.schemas.job_spec import JobSpec
from nasmith.schemas.resolved import ResolvedJob
from nasmith.schemas.worker import PreparationResult
from nasmith.search.profiling import get_or_profile_cost
from nasmith.settings import Settings
from nasmith.space import Encoding, create_job_space
from nasmith.training import device
from nasmith.training.trainer_factory import TrainerFactory


class LocalJob:
    def __init__(self, spec: JobSpec, worker_count: int = 1) -> None:
        """Validate `spec`, decode and cache its data, and size it for `worker_count` workers."""
        if spec.data and spec.data.path:
            data = spec.data.model_copy(update={"path": str(Path(spec.data.path).expanduser().resolve())})
            spec = spec.model_copy(update={"data": data})
        spec, settings = validate_job_spec(spec), Settings.load()
        if not spec.data:
            raise SpecError("`data` is missing, and a local job requires it")
        dataset = prepare(
            spec.data, cache=settings.ensure_directory("cache"), cap_bytes=int(settings.cache_gb * 1e9)
        )
        self.dataset = replace(dataset, summary=resolve_job_mirroring(spec, dataset))
        self.hardware = device.detect_hardware()
        prepared = PreparationResult(data=self.dataset.summary, hardware=self.hardware)
        self.spec = resolve_job_defaults(spec, prepared, worker_count)
        self.job = ResolvedJob(
            id="local",
            name="local",
            state="running",
            spec=self.spec,
            created_at=datetime.now(UTC),
            data=prepared.data,
            hardware=prepared.hardware,
        )
        self.space = create_job_space(self.spec, self.job.problem)

    def get_cost(self, encoding: Encoding) -> Cost:
        return get_or_profile_cost(self.space, encoding)

    def create_trainer_factory(self, task: str | None = None) -> TrainerFactory:
        """Return a factory for `task`, by default the main one."""
        device.retain_freed_memory()
        job = get_task_view(self.job, task)
        return TrainerFactory(job, self.dataset.select_task(job.data.task), self.hardware)
