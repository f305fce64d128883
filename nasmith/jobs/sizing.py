"""Sizes a job's networks and recipes for its data, hardware and time budget.

A timed job uses the speed that its preparation measured. Any other job uses a nominal speed, and so always
gets the same settings.
"""

import math
import statistics
from random import Random
from typing import Any, TypeVar

from nasmith.agents.moves import draw, enumerate_encodings, estimate_encoding_count
from nasmith.schemas.cost import SearchConstraints, WidthBudget, add_latency_estimate
from nasmith.schemas.job_spec import JobSpec, Proxy, Recipe
from nasmith.schemas.worker import PreparationResult
from nasmith.search.successive_halving import PROXY_SPEEDUP
from nasmith.space import Encoding, Space, create_job_space, make_space

RecipeT = TypeVar("RecipeT", bound=Recipe)

SCRATCH_SAMPLE_COUNT, SMALL_DATASET_FACTOR = 200_000, 3
"""From scratch, a small dataset gets up to this multiple of `min_epochs`, to reach that many samples."""
SAMPLED_NETWORK_COUNT = 64
MAX_VALIDATED_NETWORKS = 1000
MIN_FEASIBLE_FRACTION = 0.3
"""The space gets the largest scale at which this fraction of its networks satisfies the constraints."""
MIN_FILL_WORK, FILL_WORK_STEP, LATENCY_MARGIN = 100_000, 0.9, 0.9
"""With a latency limit, `fill.work` is reduced in steps until the space's starts are within the margin."""
MIN_TRIAL_SAMPLES = 500
MAX_PROXY_EPOCHS = 8
MIN_TRIALS, SHORT_SEARCH_SECONDS = 24, 300
"""Trials are shortened until the search covers this many, or promotions of the same total cost. Beyond
the worker time of a short search, the count grows with the square root of that time."""


def get_search_constraints(spec: JobSpec) -> SearchConstraints:
    allows_trivial = spec.external or bool(spec.preset)
    return SearchConstraints(**spec.limits.model_dump(), work=spec.max_work, trivial=allows_trivial)


def get_search_seconds(spec: JobSpec) -> float | None:
    """Return `budget.time` minus `final.time` of the resolved `spec`, or None without a time budget."""
    return spec.budget.time and spec.budget.time - (spec.final.time or 0)


def create_scaled_spaces(spec: JobSpec, space: Space[Any]) -> list[Space[Any]]:
    """Return the job's `space` at each scale that `resolve_network_size` may select."""
    explicit = _get_explicit_settings(spec)
    return [make_space(spec.space.name, {**s, **explicit}, space.problem) for s in space.scales() or [{}]]


def resolve_network_size(spec: JobSpec, prepared: PreparationResult, final_seconds: float) -> JobSpec:
    """Return `spec` with defaults for `max_work` and for the size settings of its space.

    `final_seconds` is the time available for the final training of one network.
    """
    name, explicit = spec.space.name, _get_explicit_settings(spec)
    space = make_space(name, explicit, prepared.data.problem)
    if estimate_encoding_count(space) <= MAX_VALIDATED_NETWORKS:
        for encoding in enumerate_encodings(space):
            space.cost(encoding)  # raises SpecError before the search if the network cannot be built
    encodings = _sample_encodings(space)
    image_count = _clamp_count(spec.final.images, prepared.data.splits["train"].images)
    total_work = final_seconds * prepared.hardware.work_per_second
    min_sample_count = space.get_training_defaults().min_epochs * image_count
    sample_count = max(
        min_sample_count,
        min(SMALL_DATASET_FACTOR * min_sample_count, 0 if space.pretrained else SCRATCH_SAMPLE_COUNT),
    )
    affordable_work = space.get_affordable_work(spec, total_work, sample_count)
    if space.pretrained and not spec.final.backbone and (families := space.baselines()):
        # Whatever the budget, a search may try the baseline at a medium size, or untimed at any size.
        family = next(iter(families.values()))
        design = family[len(family) // 2 if spec.budget.time else -1]
        affordable_work = max(
            make_space(design.space, design.settings, space.problem).cost(design.encoding).work,
            affordable_work,
        )
    max_work = spec.max_work or max(1, int(affordable_work))
    constraints = SearchConstraints(**spec.limits.model_dump(), work=max_work)
    scales = space.scales() or [{}]
    for scale in reversed(scales):
        settings = {**scale, **explicit}
        if "fill" in explicit and "width" not in explicit:
            settings.pop("width", None)
        scaled_space = make_space(name, settings, space.problem)
        costs = [
            add_latency_estimate(scaled_space.cost(encoding), prepared.latency_model)
            for encoding in encodings
        ]
        if statistics.fmean(constraints.get_max_limit_ratio(c) <= 1 for c in costs) >= MIN_FEASIBLE_FRACTION:
            break
    # For any time budget, the default `max_work` admits `MIN_FEASIBLE_FRACTION` of the networks.
    quantile_work = sorted(cost.work for cost in costs)[int(MIN_FEASIBLE_FRACTION * len(costs))]
    max_work = spec.max_work or max(max_work, quantile_work)
    can_fill, limits = "fill" in space.config_type.model_fields, spec.limits
    if can_fill and not explicit.keys() & {"width", "fill"} and scale != scales[-1]:
        # At a fixed width, the search would favor the blocks whose cost is closest to the limits.
        max_width = min(space.max_fill_ratio * settings["width"], 2 * scales[-1]["width"])
        fill = WidthBudget(params=limits.params, macs=limits.macs, work=max_work, widest=max_width)
        settings |= {"width": None, "fill": fill.model_dump()}
        while limits.latency_ms and settings["fill"]["work"] > MIN_FILL_WORK:
            filled_space = make_space(name, settings, space.problem)
            costs = [
                add_latency_estimate(filled_space.cost(e), prepared.latency_model)
                for e in space.starts() or encodings
            ]
            if (
                statistics.median(cost.latency_ms or 0 for cost in costs)
                <= LATENCY_MARGIN * limits.latency_ms
            ):
                break
            settings["fill"]["work"] = int(FILL_WORK_STEP * settings["fill"]["work"])
    plugin = spec.space.model_validate({"name": name, **settings})
    return spec.model_copy(update={"space": plugin, "max_work": max_work})


def estimate_convergence_seconds(spec: JobSpec, prepared: PreparationResult) -> float:
    """Return the seconds in which one worker trains the largest feasible network for `max_epochs`."""
    space = create_job_space(spec, prepared.data.problem)
    epochs = spec.final.epochs or space.get_training_defaults().max_epochs
    sample_count = epochs * _clamp_count(spec.final.images, prepared.data.splits["train"].images)
    encodings = _list_feasible_encodings(spec, space, prepared)
    work = max((space.get_training_work(encoding, spec.final) for encoding in encodings), default=0)
    return sample_count * (work or math.inf) / prepared.hardware.work_per_second


def resolve_recipe(
    recipe: RecipeT, space: Space[Any], prepared: PreparationResult, *, is_augmented: bool = True
) -> RecipeT:
    """Return `recipe` with the defaults of `space` for the `prepared` data and hardware.

    Unless `is_augmented`, `shift`, `zoom` and `crop` of `augment` default to 0.
    """
    data, defaults = prepared.data, space.get_training_defaults()
    image_count = _clamp_count(recipe.images, data.splits["train"].images)
    optimizer = recipe.optimizer or defaults.optimizer
    default_batch_size = min(defaults.batch_size[prepared.hardware.device], max(16, image_count // 16))
    augment = {name: getattr(defaults, name) * is_augmented for name in ("shift", "zoom", "crop")}
    augment["flip"] = data.flip
    changes = {
        "images": image_count,
        "val_images": _clamp_count(recipe.val_images, data.splits["val"].images),
        "batch_size": min(image_count, recipe.batch_size or default_batch_size),
        "optimizer": optimizer,
        "lr": recipe.lr or defaults.learning_rates[optimizer],
        "augment": recipe.augment.model_copy(update=augment | recipe.augment.model_dump(exclude_none=True)),
    }
    return recipe.model_copy(update=changes)


def resolve_trial_recipe(
    spec: JobSpec, space: Space[Any], prepared: PreparationResult, worker_count: int, seconds: float | None
) -> Proxy:
    """Return `spec.proxy` with all defaults, sized so that `worker_count` workers complete `MIN_TRIALS`.

    `seconds` is the duration of the search, or None without a time budget.
    """
    data, speedup = prepared.data, PROXY_SPEEDUP if spec.proxy.method == "probe" else 1
    max_sample_count: float = space.get_training_defaults().trial_samples[prepared.hardware.device]
    if seconds and worker_count:
        trial_count = MIN_TRIALS * max(1, math.sqrt(seconds * worker_count / SHORT_SEARCH_SECONDS))
        trial_work = seconds * worker_count / trial_count * prepared.hardware.work_per_second
        max_sample_count = min(
            max_sample_count, speedup * trial_work / _estimate_sample_work(spec, space, prepared)
        )
    sample_count, class_count = max(MIN_TRIAL_SAMPLES, int(max_sample_count)), len(data.classes)
    proxy = space.resolve_proxy(spec.proxy, prepared, sample_count, seconds)
    requested_count = proxy.images or max(class_count, round(sample_count / (proxy.epochs or 1)))
    image_count = min(data.splits["train"].images, requested_count)
    changes = {
        "images": image_count,
        "epochs": proxy.epochs or max(1, min(MAX_PROXY_EPOCHS, round(sample_count / image_count))),
        "val_images": proxy.val_images or max(500, sample_count // 5, 5 * class_count),
    }
    return resolve_recipe(proxy.model_copy(update=changes), space, prepared, is_augmented=False)


def _clamp_count(requested_count: int | None, available_count: int) -> int:
    return min(available_count, requested_count or available_count)


def _get_explicit_settings(spec: JobSpec) -> dict[str, Any]:
    return {key: value for key, value in spec.space.settings.items() if value is not None}


def _estimate_sample_work(spec: JobSpec, space: Space[Any], prepared: PreparationResult) -> float:
    """Return the proxy's work per training sample for the largest feasible network, which agents favor."""
    proxy_space, encodings = (
        create_job_space(spec, space.problem, proxy=True),
        _list_feasible_encodings(spec, space, prepared),
    )
    return max((proxy_space.get_training_work(e, spec.proxy) for e in encodings), default=0) or 2e7


def _list_feasible_encodings(spec: JobSpec, space: Space[Any], prepared: PreparationResult) -> list[Encoding]:
    constraints = get_search_constraints(spec)
    costs = (
        (e, add_latency_estimate(space.cost(e), prepared.latency_model)) for e in _sample_encodings(space)
    )
    return [encoding for encoding, cost in costs if constraints.get_max_limit_ratio(cost) <= 1]


def _sample_encodings(space: Space[Any]) -> list[Encoding]:
    """Return a fixed sample of distinct networks. Trivial ones are omitted unless there are no others."""
    rng = Random(0)
    samples = (draw(space, rng) for _ in range(SAMPLED_NETWORK_COUNT))
    encodings = list({space.key(encoding): encoding for encoding in samples}.values())
    return [encoding for encoding in encodings if not space.cost(encoding).trivial] or encodings
