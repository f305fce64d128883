"""Builds a job from the command line, submits it, and shows its progress and its result."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Exit

import nasmith
from nasmith.cli import output
from nasmith.cli.output import print_stderr, print_stdout
from nasmith.errors import NasmithError, SpecError
from nasmith.storable import check_storable
from nasmith.utils.units import format_seconds

if TYPE_CHECKING:
    from nasmith.client.user import Client
    from nasmith.schemas.job import Job

JobValues = dict[str, Any]
"""A job's settings before validation."""
JOB_SUFFIXES = (".yaml", ".yml", ".json")


def parse_data_source(source: str) -> dict[str, Any]:
    """Return the `data` section for `source`. An existing path takes precedence over a dataset's name."""
    from nasmith.schemas.data import NAMED_DATASETS

    is_name = source.lower() in NAMED_DATASETS and not Path(source).exists()
    return {"name": source.lower()} if is_name else {"path": source}


def load_job(source: str) -> JobValues:
    """Return the settings for `source`, a dataset or a job file.

    A job file's data path is relative to the file's directory, if it exists there.
    """
    from nasmith.jobs.job_file import assign_setting, read_job_file

    path = Path(source).expanduser()
    if path.suffix.lower() not in JOB_SUFFIXES or path.is_dir():
        return {"data": parse_data_source(source)}
    job = read_job_file(path)
    data = job.get("data")
    data = data.get("path") if isinstance(data, dict) else data
    if isinstance(data, str) and (data_path := path.parent / data).exists():
        assign_setting(job, "data.path", str(data_path))
    return job


def apply_overrides(job: JobValues, values: dict[str, Any], assignments: list[str] | None) -> JobValues:
    """Update and return `job`: set the `values` that are not None, by dotted key, and then `assignments`."""
    from nasmith.jobs.job_file import apply_assignments, assign_setting

    for path, value in values.items():
        if value is not None:
            assign_setting(job, path, value)
    apply_assignments(job, assignments or [])
    return job


def run_job(values: JobValues, as_json: bool, detach: bool = False, export_root: Path | None = None) -> None:
    """Submit the job with the settings `values` and, unless `detach`, show its progress and result.

    If `export_root` is given, the trained model is exported to its subdirectory named after the job's id.
    """
    from nasmith.client.transport import ApiError
    from nasmith.settings import Settings

    check_storable(values)
    spec, settings, files = nasmith.JobSpec.parse(values), Settings.load(), list[Path]()
    if not settings.url:  # a remote service may have plug-ins that this machine lacks
        spec, files = _resolve_space_files(spec)
    path = Path(spec.data.path).expanduser() if spec.data and spec.data.path else None
    roots = [path] if path and path.exists() else []
    is_path_missing = path and not roots
    needs_workers = not (spec.external or detach or is_path_missing)
    with nasmith.connect(workers=needs_workers, data_roots=roots + files, settings=settings) as client:
        if owns_service(client) and is_path_missing:
            raise SpecError(f"{path} does not exist")
        if owns_service(client) and detach:
            raise NasmithError("--detach needs a running service: start one with `nasmith serve`")
        try:
            job = client.submit(spec)
        except ApiError as error:
            if is_path_missing and str(error).startswith("data.path"):
                raise SpecError(f"{path} does not exist here, nor for the service ({error})") from error
            raise
        suffix = f": waiting for your trainer at {client.url}" if spec.external else ""
        print_stderr(f"job {job.id}{suffix}")
        if detach:
            output.print_result(as_json, {"job": job, "best": []}, job.id)
            return
        job = attach_to_job(client, job)
        print_job_result(client, job, as_json)
        if job.result and export_root:
            exported = client.export(job.id, export_root / job.id)
            print_stderr(f"exported to {export_root / job.id}: {', '.join(file.name for file in exported)}")
        elif job.result:
            task_option = " --task TASK" if job.result.others else ""
            print_stderr(f"get the model with `nasmith export {job.id} --out DIRECTORY{task_option}`")


def _resolve_space_files(spec: nasmith.JobSpec) -> tuple[nasmith.JobSpec, list[Path]]:
    """Validate `spec`, and return it with its space's existing file paths made absolute, and those paths."""
    from nasmith.jobs.validation import validate_job_spec
    from nasmith.space import create_job_space

    names = create_job_space(validate_job_spec(spec)).file_settings
    paths = {name: Path(value).expanduser() for name in names if (value := spec.space.settings.get(name))}
    paths = {name: path.resolve() for name, path in paths.items() if path.exists()}
    space = spec.space.model_copy(update={name: str(path) for name, path in paths.items()})
    return spec.model_copy(update={"space": space}), list(paths.values())


def owns_service(client: Client) -> bool:
    """Return whether `client` started its service, which therefore stops when `client` is closed."""
    return getattr(client, "service", None) is not None


def attach_to_job(client: Client, job: Job) -> Job:
    """Show the progress of `job` and return its last state. SIGINT pauses it if `client` owns the service."""
    from nasmith.cli.progress import show_progress

    try:
        return show_progress(client, job)
    except KeyboardInterrupt as error:
        if not owns_service(client):
            print_stderr(f"the job continues: `nasmith watch {job.id}` or `nasmith cancel {job.id}`")
        elif not client.get_job(job.id).finished:
            client.pause_job(job.id)
            print_stderr(f"paused: continue with `nasmith resume {job.id}`")
        raise Exit(130) from error


def print_job_result(client: Client, job: Job, as_json: bool) -> None:
    """Print the best trials and the comparisons of `job`. Raises `NasmithError` if it has failed."""
    count = 10 if as_json else 5
    best = [trial for task in job.tasks or [""] for trial in client.list_best_trials(job.id, count, task)]
    if as_json:
        output.print_json({"job": job, "best": best})
    elif job.state != "failed":
        activity = f"{job.done} architectures" if job.spec.train is None else "training"
        print_stdout(f"job {job.id} is {job.state}: {activity} in {format_seconds(job.elapsed)}")
        if best and job.spec.train is None:
            output.print_trials(best)
        if job.result and job.data:
            for task, comparison in zip(job.tasks, (job.result, *job.result.others), strict=True):
                output.print_comparison(comparison, job.data.tasks[task])
    if job.state == "failed":
        raise NasmithError(f"job {job.id} failed: {job.error}")
