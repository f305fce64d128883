"""Values derived from a stored job: a task's view of it, a trial's space, its input files."""

from pathlib import Path
from typing import Any, TypeVar

from nasmith.jobs.defaults import resolve_metric
from nasmith.schemas.job import Job
from nasmith.schemas.job_spec import JobSpec
from nasmith.schemas.trial import Trial
from nasmith.space import Space, create_job_space, make_space

JobT = TypeVar("JobT", bound=Job)


def create_trial_space(job: Job, trial: Trial) -> Space[Any]:
    """Return the space of the encoding of `trial`: a baseline's space, or else that of `job`."""
    plugin = trial.space or job.spec.space
    return make_space(plugin.name, plugin.settings, get_task_view(job, trial.task).problem)


def create_retraining_spec(job: Job, trial: Trial) -> dict[str, Any]:
    """Return the spec of a job that fully trains the architecture of `trial` on the data of `job`."""
    space, data = trial.space or job.spec.space, job.spec.data
    if data and trial.task and len(job.tasks) > 1:
        data = data.model_copy(update={"task": trial.task})
    return {"train": trial.encoding, "space": space.model_dump(), "data": data and data.model_dump()}


def get_task_view(job: JobT, task: str | None) -> JobT:
    """Return `job` with the data summary and the metric of `task`."""
    if not job.data or task is None or task == job.data.task:
        return job
    data, spec = job.data.tasks[task], job.spec
    reward = spec.reward.model_copy(update={"metric": resolve_metric(None, data)})
    return job.model_copy(update={"data": data, "spec": spec.model_copy(update={"reward": reward})})


def get_input_paths(spec: JobSpec) -> dict[str, Path]:
    """Return the paths that `spec` reads under the data roots, keyed by `data` or by the space setting."""
    paths = {name: spec.space.settings.get(name) for name in create_job_space(spec).file_settings}
    paths["data"] = spec.data and spec.data.path
    return {name: Path(path) for name, path in paths.items() if path}
