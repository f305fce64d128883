"""Validates a submitted job and fills in the defaults that need no data."""

from random import Random
from typing import Any

from nasmith import plugins
from nasmith.agents.moves import draw
from nasmith.errors import SpecError
from nasmith.jobs.defaults import DEFAULT_BUDGET_SECONDS
from nasmith.jobs.strategies import get_strategy, requires_trials
from nasmith.schemas.job_spec import AUTO, Budget, Final, JobSpec, Plugin
from nasmith.space import (
    Space,
    create_job_space,
    find_space_by_architecture,
    get_architecture_settings,
    make_space,
)
from nasmith.tasks.base import Task
from nasmith.tasks.classification.task import Classification

DEFAULT_SPACE, DEFAULT_NECK_SPACE = "nsc", Task.default_space
"""The spaces of a job that gives encodings or space settings, but no space's name."""


def validate_job_spec(spec: JobSpec) -> JobSpec:
    """Return `spec` with the defaults that need no data. Raise `SpecError` if a setting is invalid."""
    spec = spec.model_copy(update={"space": _infer_space(spec)})
    space = create_job_space(spec)
    if spec.agent.name == AUTO:
        name = "supernet" if space.supports_supernet and not requires_trials(spec) else "surrogate"
        spec = spec.model_copy(update={"agent": spec.agent.model_copy(update={"name": name})})
    strategy = get_strategy(spec)
    spec = strategy.validate_spec(spec, space)
    queue = tuple(_parse_encoding(space, value, f"queue.{index}") for index, value in enumerate(spec.queue))
    train = None if strategy.has_search else _parse_encoding(space, spec.train, "train")
    budget, final_seconds = spec.budget, spec.final.time
    if budget == Budget() and not strategy.has_fixed_length(spec):
        budget = Budget(time=DEFAULT_BUDGET_SECONDS)
    if strategy.has_search and final_seconds and budget.time and final_seconds >= budget.time:
        raise SpecError(f"final.time ({final_seconds:g} s) must be less than budget.time ({budget.time:g} s)")
    changes: dict[str, Any] = {"queue": queue, "train": train, "budget": budget}
    if spec.data:
        _check_trainable(spec, space)
        # If the space is still `auto`, preparation may select the one for photographs.
        data_space = make_space(Classification.default_photo_space) if spec.space.name == AUTO else space
        explicit = spec.data.model_dump(exclude_none=True, exclude={"size_factor"})
        defaults = {k: v for k, v in data_space.get_data_defaults().items() if k not in explicit}
        changes["data"] = spec.data.model_copy(update=defaults)
    else:
        changes["space"] = spec.space.with_config(space.config)
        changes["halving"] = spec.halving.model_copy(update={"levels": 1})
        changes["final"] = Final(enabled=False)
    return spec.model_copy(update=changes)


def _infer_space(spec: JobSpec) -> Plugin:
    """Return `spec.space` with the name and settings that the other settings of `spec` imply.

    The name stays `auto` if no setting depends on a particular space.
    """
    name, settings = spec.space.name, spec.space.settings
    if isinstance(spec.train, str):
        name = (find_space_by_architecture(spec.train) or DEFAULT_SPACE) if name == AUTO else name
        return Plugin.model_validate({"name": name, **get_architecture_settings(name, spec.train, settings)})
    has_encodings = spec.external or spec.queue or spec.warm_start or spec.train is not None
    if name == AUTO and (has_encodings or settings or spec.proxy.space or spec.reward.density_weight):
        candidates = (each for each in (DEFAULT_SPACE, DEFAULT_NECK_SPACE) if _has_settings(each, settings))
        name = next(candidates, DEFAULT_SPACE)
    return spec.space.model_copy(update={"name": name})


def _has_settings(space_name: str, settings: dict[str, Any]) -> bool:
    return set(settings) <= set(plugins.load_class("space", space_name).config_type.model_fields)


def _parse_encoding(space: Space[Any], value: object, setting_path: str) -> Any:
    try:
        return space.parse(value)
    except SpecError as error:
        raise SpecError(f"{setting_path}: {error}") from error


def _check_trainable(spec: JobSpec, space: Space[Any]) -> None:
    """Raise `SpecError` unless workers can build and score the networks of `space` as `spec` describes."""
    if not space.is_trainable:
        raise SpecError(f"the {spec.space.name} space builds no networks; use it with `trainer: external`")
    try:
        create_job_space(spec, proxy=True)
    except SpecError as error:
        raise SpecError(f"proxy.{error}") from error
    if file_settings := (spec.proxy.space or {}).keys() & space.file_settings:
        raise SpecError(f"proxy.space.{min(file_settings)}: a file can only be named under `space`")
    if spec.reward.density_weight:
        space.density(draw(space, Random(0)))  # raises if the space defines no density
