"""Decides when a search terminates, and describes why it failed if it has no result."""

import math

from nasmith.jobs.sizing import get_search_seconds
from nasmith.jobs.strategies import get_strategy
from nasmith.schemas.job import Job
from nasmith.schemas.trial import PENDING_STATES
from nasmith.utils.units import format_seconds
from nasmith_master.storage.database import JobStore

MAX_FAILURES = 8
"""A job with this many failed trials and no completed one samples no further architecture."""
MAX_REJECTIONS = 200
"""The same bound for trials that are rejected because their profiled cost exceeds a limit."""
MEASURING_FRACTION, MAX_MEASURING_SECONDS = 0.2, 20.0
"""The part of the search time that is reserved for the `measuring` stage."""


def get_search_deadline(job: Job) -> float:
    """Return the value of `job.elapsed` at which its trials stop, or infinity without a time budget."""
    seconds = get_search_seconds(job.spec)
    if seconds and job.spec.limits.latency_ms and not job.spec.external:
        return seconds - min(MAX_MEASURING_SECONDS, MEASURING_FRACTION * seconds)
    return math.inf if seconds is None else seconds


def is_timed_out(job: Job) -> bool:
    """Return whether the trials of `job` must stop. A supernet's worker enforces the deadline itself."""
    # Without a result the job would fail, so the search may then use half of final training's time.
    grace_seconds = 0 if job.count_trials("completed") else (job.spec.final.time or 0) / 2
    return job.elapsed >= get_search_deadline(job) + grace_seconds and get_strategy(job.spec).accepts_trials


def get_search_progress(job: Job) -> float:
    """Return the used fraction of the trial budget or of the search time of `job`, whichever is larger."""
    trial_fraction = job.sampled / (job.spec.budget.trials or math.inf)
    return min(1.0, max(trial_fraction, job.elapsed / (get_search_deadline(job) or math.inf)))


def can_add_architecture(job: Job) -> bool:
    has_many_failures = (
        job.count_trials("failed") >= MAX_FAILURES or job.count_trials("rejected") >= MAX_REJECTIONS
    )
    if has_many_failures and not job.count_trials("completed"):
        return False
    return get_strategy(job.spec).accepts_trials and job.sampled < (job.spec.budget.trials or math.inf)


def is_search_finished(job: Job, *, is_exhausted: bool) -> bool:
    """Return whether the search must end. `is_exhausted` says that the sampler has no further trial."""
    is_full = not can_add_architecture(job) and job.spec.halving.levels == 1
    return is_timed_out(job) or (not job.count_trials(*PENDING_STATES) and (is_exhausted or is_full))


def describe_search_failure(job: Job, store: JobStore) -> str | None:
    """Return why the finished search of `job` has no completed trial, or None if it has one."""
    if job.count_trials("completed"):
        return None
    if failed := store.list_trials(job.id, 0, 1, "failed"):
        if failed[0].role == "supernet":
            return f"the supernet's search failed: {failed[0].error}"
        return f"no trial completed and {job.count_trials('failed')} failed; the first: {failed[0].error}"
    if rejected := store.list_trials(job.id, 0, MAX_REJECTIONS, "rejected"):
        error = min(rejected, key=lambda trial: job.spec.limits.get_max_limit_ratio(trial.cost)).error
        return (
            f"none of {job.count_trials('rejected')} candidates was within the limits; the smallest: {error}"
        )
    return f"no trial finished within the time budget of {format_seconds(job.spec.budget.time or 0)}"
