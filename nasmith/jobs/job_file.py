"""Reads job files as JSON or YAML, by their suffix, and values typed on the command line as YAML."""

from pathlib import Path
from typing import Any

from nasmith.errors import SpecError
from nasmith.utils.yaml_loader import parse_json, parse_yaml

MAX_BYTES = 2**20


def read_job_file(path: Path) -> dict[str, Any]:
    """Return the settings in the file at `path`, without top-level nulls. Raises `SpecError`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SpecError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > MAX_BYTES:
        raise SpecError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB for a job file")
    job = (parse_json if path.suffix.lower() == ".json" else parse_yaml)(content, str(path))
    if not isinstance(job, dict):
        raise SpecError(f"{path} must hold keys such as `data` and `budget`")
    return {key: value for key, value in job.items() if value is not None}


def assign_setting(job: dict[str, Any], path: str, value: Any) -> None:
    """Set the dotted key `path` of `job`, such as `space.width`, to `value`.

    Changing a plug-in's name discards the previous plug-in's settings.
    """
    *sections, key = path.split(".")
    for section in sections:
        current = job.get(section)
        if isinstance(current, bool) and section == "final":
            current = {"enabled": current}
        if not isinstance(current, dict):
            current = {"path" if section == "data" else "name": current} if isinstance(current, str) else {}
        if key == "name" and section in ("space", "agent") and current.get("name", value) != value:
            current = {}
        job[section] = job = current
    job[key] = value


def apply_assignments(job: dict[str, Any], assignments: list[str]) -> None:
    """Apply `assignments`, the values of `--set key=value` options, to `job` in place."""
    for assignment in assignments:
        path, equals, value = assignment.partition("=")
        if not equals:
            raise SpecError(f"--set takes key=value, not {assignment!r}")
        assign_setting(job, path.strip(), parse_yaml(value, f"--set {path}"))
