"""Fills in the defaults of a job that depend on its data and hardware."""

import math
from typing import Any

from nasmith import plugins
from nasmith.errors import SpecError
from nasmith.jobs.sizing import (
    estimate_convergence_seconds,
    get_search_seconds,
    resolve_network_size,
    resolve_recipe,
)
from nasmith.jobs.strategies import get_strategy
from nasmith.schemas.data import DataSummary
from nasmith.schemas.job_spec import AUTO, JobSpec, Plugin
from nasmith.schemas.worker import PreparationResult
from nasmith.space import Space, create_job_space
from nasmith.tasks.registry import TASKS

DEFAULT_BUDGET_SECONDS = 15 * 60
MIN_FINAL_FRACTION, MAX_FINAL_FRACTION = 0.45, 0.87
"""The bounds on the default fraction of a search job's time that is reserved for final training."""
FRACTION_PER_DOUBLING, SMALL_JOB_WORKER_SECONDS = 0.1, 2 * 20 * 60
"""The upper bound falls for each doubling of worker time above a small job's, as searching then pays more."""
CLASS_IMBALANCE_RATIO = 3
"""The ratio of the largest class to the smallest from which balanced accuracy is the default metric."""


def resolve_space_name(spec: JobSpec, data: DataSummary) -> JobSpec:
    """Return `spec` with the default space for `data` in place of `auto`.

    Raises `SpecError` if `spec` names a space that does not support the task of `data`.
    """
    task, name = TASKS[data.task], spec.space.name
    default_name = task.default_photo_space if data.photographs else task.default_space
    if name == AUTO:
        return spec.model_copy(update={"space": Plugin(name=default_name)})
    space_class = plugins.load_class("space", name)
    if data.task not in (tasks := (space_class.default_problem.task, *space_class.other_tasks)):
        problem = f"the {name} space is for {' and '.join(tasks)}, but this is a {data.task} set"
        raise SpecError(f"{problem}; use {default_name}")
    return spec


def resolve_job_defaults(
    spec: JobSpec, prepared: PreparationResult, worker_count: int, elapsed: float = 0
) -> JobSpec:
    """Return the validated `spec` with all defaults for the `prepared` data and `worker_count` workers.

    `elapsed` is the part of the time budget that preparation has used.
    """
    data, strategy = prepared.data, get_strategy(spec)
    spec = resolve_space_name(spec, data)
    spec = spec.model_copy(update={"space": spec.space.model_copy(update=prepared.space_settings)})
    space, speedup = create_job_space(spec, data.problem), prepared.hardware.final_speedup
    if spec.proxy.method == "probe" and not (space.pretrained and data.task == "classification"):
        raise SpecError("proxy.method='probe' requires a space of pretrained classifiers, such as backbone")
    if not strategy.has_search:
        final_seconds = spec.final.time or spec.budget.time
        spec = space.resolve_defaults(spec, prepared, final_seconds and final_seconds * speedup)
    elif spec.budget.time and not strategy.shares_weights:
        available_seconds = max(spec.budget.time - elapsed, spec.budget.time / 2)
        doublings = math.log2(max(1, worker_count * spec.budget.time / SMALL_JOB_WORKER_SECONDS))
        fraction = MAX_FINAL_FRACTION - FRACTION_PER_DOUBLING * doublings
        max_seconds = spec.final.time or max(MIN_FINAL_FRACTION, fraction) * available_seconds
        spec = _resolve_sizes(spec, space, prepared, max_seconds * speedup)
        # The search gets the time in which longer training would no longer improve the model.
        useful_seconds = estimate_convergence_seconds(spec, prepared) / speedup
        final_seconds = spec.final.time or min(
            max_seconds, max(useful_seconds, MIN_FINAL_FRACTION * available_seconds)
        )
    else:
        final_seconds = spec.final.time or (spec.budget.time and spec.budget.time * MIN_FINAL_FRACTION)
        # A single worker divides the time between the winner and its baseline.
        seconds = (final_seconds or MIN_FINAL_FRACTION * DEFAULT_BUDGET_SECONDS) * min(1, worker_count / 2)
        spec = _resolve_sizes(spec, space, prepared, seconds)
    space = create_job_space(spec, data.problem)
    proxy_settings = space.proxy_settings() if spec.proxy.space is None else spec.proxy.space
    baselines = spec.final.baselines or ("one" if strategy.has_search else "none")
    final_changes = {"time": final_seconds if spec.final.enabled else None, "baselines": baselines}
    changes = {
        "space": spec.space.with_config(space.config),
        "proxy": spec.proxy.model_copy(update={"space": proxy_settings}),
        "final": resolve_recipe(spec.final.model_copy(update=final_changes), space, prepared),
        "reward": spec.reward.model_copy(update={"metric": resolve_metric(spec.reward.metric, data)}),
    }
    spec = spec.model_copy(update=changes)
    search_seconds = (deadline := get_search_seconds(spec)) and max(deadline - elapsed, deadline / 10)
    proxy = strategy.resolve_proxy(spec, space, prepared, worker_count, search_seconds)
    return spec.model_copy(update={"proxy": proxy})


def _resolve_sizes(spec: JobSpec, space: Space[Any], prepared: PreparationResult, seconds: float) -> JobSpec:
    """Return `spec` with the network sizes that suit `seconds` of final training on one worker."""
    return resolve_network_size(space.resolve_defaults(spec, prepared, seconds), prepared, seconds)


def resolve_metric(metric: str | None, data: DataSummary) -> str:
    """Return `metric`, or the default for `data` if it is None. Raise `SpecError` if the task lacks it."""
    metrics, counts = TASKS[data.task].metrics, [count for count in data.splits["train"].per_class if count]
    if metric and metric not in metrics:
        raise SpecError(f"reward.metric: {data.task} is scored by {' or '.join(metrics)}, not {metric}")
    is_imbalanced = "balanced_accuracy" in metrics and max(counts) >= CLASS_IMBALANCE_RATIO * min(counts)
    return metric or ("balanced_accuracy" if is_imbalanced else metrics[0])
