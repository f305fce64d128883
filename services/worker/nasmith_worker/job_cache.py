"""An LRU cache of the loaded data of the jobs that a worker has served."""

from nasmith.jobs.views import get_task_view
from nasmith.schemas.job import Hardware, Job
from nasmith.schemas.resolved import ResolvedJob
from nasmith.training.trainer_factory import TrainerFactory
from nasmith.utils.heartbeat import Progress
from nasmith_worker.input_cache import InputCache

MAX_CACHED_JOBS = 4


class JobCache:
    def __init__(self, hardware: Hardware, inputs: InputCache) -> None:
        self.hardware, self.inputs = hardware, inputs
        self._factories: dict[str, dict[str, TrainerFactory]] = {}
        """By job id, the least recently used first."""

    def __contains__(self, job: Job) -> bool:
        return job.id in self._factories

    def get_factories(self, job: Job, progress: Progress) -> dict[str, TrainerFactory]:
        """Return the trainer factories of the prepared `job` by task, the main one first."""
        if not (factories := self._factories.pop(job.id, None)):
            dataset, job = self.inputs.load(job, lambda _: progress(0)), ResolvedJob.from_job(job)
            factories = {
                task: TrainerFactory(get_task_view(job, task), dataset.select_task(task), self.hardware)
                for task in job.tasks
            }
        self._factories[job.id] = factories
        if len(self._factories) > MAX_CACHED_JOBS:
            del self._factories[next(iter(self._factories))]
        return factories
