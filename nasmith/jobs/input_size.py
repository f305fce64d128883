"""Fits a finalist's input size to the latency limit by measurement, as the search only had estimates."""

from functools import cache

from nasmith.export.latency import measure_latency
from nasmith.jobs.baselines import estimate_cost, parse_design
from nasmith.jobs.final_rounds import resizes_finalists
from nasmith.jobs.sizing import get_search_constraints
from nasmith.schemas.job import Job
from nasmith.space import Design
from nasmith.utils.heartbeat import Progress

PREDICTION_TOLERANCE = 1.1
"""A size is measured if its predicted latency is within this multiple of the limit."""


def fit_input_size(job: Job, design: Design, progress: Progress) -> tuple[Design, float]:
    """Return `design` at the largest size measured within the limits, or else its smallest, and its latency.

    Unless `resizes_finalists` holds, `design` is only measured.
    """
    (space, encoding), limits = parse_design(job, design), get_search_constraints(job.spec)
    encodings = list(space.list_resized(encoding)) if resizes_finalists(job) else [encoding]
    designs = [design._replace(encoding=resized) for resized in encodings]

    @cache
    def measure(index: int) -> float:
        progress(0)
        return measure_latency(space, encodings[index], limits.device, limits.latency_ms, job.latency_model)

    latency_ms = measure(encodings.index(encoding))
    scale = latency_ms / (estimate_cost(job, design).latency_ms or latency_ms) / PREDICTION_TOLERANCE

    def is_within_limits(index: int) -> bool:
        cost = estimate_cost(job, designs[index])
        is_likely = limits.get_max_limit_ratio(cost._replace(latency_ms=scale * (cost.latency_ms or 0))) <= 1
        return is_likely and limits.get_max_limit_ratio(cost._replace(latency_ms=measure(index))) <= 1

    index = next(filter(is_within_limits, range(len(designs) - 1, 0, -1)), 0)
    return designs[index], measure(index)
