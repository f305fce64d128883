"""Selects the baselines that a winner is compared with, at the winner's cost."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from nasmith.jobs.comparison import compute_cost_ratio, is_comparable_cost
from nasmith.jobs.sizing import get_search_constraints
from nasmith.schemas.cost import Cost, Limits, add_latency_estimate
from nasmith.schemas.job import Job
from nasmith.search.profiling import get_or_profile_cost
from nasmith.space import Design, Encoding, Space, make_space


def select_baselines(
    job: Job, space: Space[Any], winner_cost: Cost, *, is_contender: bool = False
) -> dict[str, Design]:
    """Return the baselines of `space` by label, the main one first.

    The main one is from the first family that has a size comparable to `winner_cost`.
    `final.baselines: all` adds the other families, and the main family's largest size within the limits.

    With `is_contender`, a timed job's main baseline is instead the largest fine-tuned classifier that the job
    could deliver, because a larger input nearly always improves those.
    """
    families, limits = space.baselines(), job.spec.limits
    if not families or job.spec.final.baselines == "none":
        return {}
    nearest: dict[str, Design] = {}
    main = next(iter(families))
    for label, family in families.items():
        nearest[label] = _find_nearest_design(job, family, winner_cost)
        if is_comparable_cost(limits, winner_cost, estimate_cost(job, nearest[label])):
            main = label
            break
    is_fine_tuned = space.pretrained and not job.spec.final.backbone
    if is_contender and is_fine_tuned and job.spec.budget.time and job.spec.final.baselines == "one":
        main = next(iter(families))
        return {main: _filter_by_limits(job, families[main], get_search_constraints(job.spec))[-1]}
    designs = {main: nearest[main]}
    if job.spec.final.baselines == "all":
        if (
            limits.get_active_limits()
            and (largest := _filter_by_limits(job, families[main], limits)[-1]) != designs[main]
        ):
            designs[f"{main}-larger"] = largest
        for label, family in families.items():
            designs[label] = nearest.get(label) or _find_nearest_design(job, family, winner_cost)
    return designs


def parse_design(job: Job, design: Design) -> tuple[Space[Any], Encoding]:
    """Return the space of `design` for the problem of `job`, and the parsed encoding."""
    space = make_space(design.space, design.settings, job.problem)
    return space, space.parse(design.encoding)


def estimate_cost(job: Job, design: Design) -> Cost:
    """Return the cost of `design`, with an estimated latency if `job` has a latency limit."""
    return add_latency_estimate(get_or_profile_cost(*parse_design(job, design)), job.latency_model)


def identify_design(job: Job, design: Design) -> object:
    """Return a value that is equal for designs with the same layers and input, even across spaces."""
    space, encoding = parse_design(job, design)
    return space.source(encoding) or (type(space), space.config, space.key(encoding)), space.get_input_spec(
        encoding
    )


def _filter_by_limits(job: Job, family: Sequence[Design], limits: Limits) -> Sequence[Design]:
    """Return the prefix of the ascending `family` that is within `limits`, or else its smallest."""
    count = bisect_right(family, 1.0, key=lambda d: limits.get_max_limit_ratio(estimate_cost(job, d)))
    return family[: max(1, count)]


def _find_nearest_design(job: Job, family: Sequence[Design], winner_cost: Cost) -> Design:
    """Return the design of the ascending `family` that is within the limits and nearest to `winner_cost`."""

    def get_ratio(design: Design) -> float:
        return compute_cost_ratio(job.spec.limits, winner_cost, estimate_cost(job, design))

    family = _filter_by_limits(job, family, job.spec.limits)
    index = bisect_right(family, 1.0, key=get_ratio)
    return min(family[max(0, index - 1) : index + 1], key=lambda d: max(ratio := get_ratio(d), 1 / ratio))
