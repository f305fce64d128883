"""The order of final training in a timed job: a short comparison, and then only its leader."""

import math
from collections.abc import Sequence
from typing import Any

from nasmith.schemas.job import Job
from nasmith.schemas.job_spec import JobSpec, Recipe, Reward
from nasmith.schemas.resolved import ResolvedJob
from nasmith.schemas.trial import Trial, TrialT
from nasmith.search.reward import smooth_reward
from nasmith.search.successive_halving import can_continue, get_level_recipe
from nasmith.space import Space, create_job_space

MAX_EPOCHS = 100_000
MIN_CONTINUATION_FRACTION = 0.1
"""The leader is not trained further if less than this fraction of `final.time` remains."""


def get_epoch_limit(spec: JobSpec, space: Space[Any]) -> float:
    """Return the most epochs of final training. A job that has only a time budget uses all of it."""
    is_open_ended = spec.budget.time and not spec.budget.trials
    return MAX_EPOCHS if is_open_ended else space.get_training_defaults().max_epochs


def resizes_finalists(job: Job) -> bool:
    """Return whether planning fits the input size to the latency limit, which then needs no screening."""
    spec = job.spec
    is_timed = spec.budget.time and spec.final.enabled and spec.limits.latency_ms
    return bool(is_timed) and create_job_space(spec, job.problem).is_resizable


def count_inherited_samples(job: ResolvedJob, parent: Trial, recipe: Recipe) -> float:
    """Return how many samples the completed `parent` has trained on, or 0 if `recipe` cannot continue it."""
    if parent.role != "search":
        return (parent.epochs or 0) * job.get_final_recipe().images
    parent_recipe = get_level_recipe(job.spec, parent.level)
    return parent_recipe.epochs * parent_recipe.images * can_continue(job.spec, parent.level, recipe)


def is_blocked(trial: Trial) -> bool:
    """Return whether `trial` is a baseline that waits for the winner to end, to train for as many epochs."""
    return trial.role == "extra" and trial.epochs is None


def select_leader(job: Job, finals: Sequence[TrialT]) -> TrialT | None:
    """Return the trial among the finished `finals` that is now to be trained further, if any.

    That is the best model of the comparison.
    """
    remaining_seconds = (job.spec.budget.time or 0) - job.elapsed
    if finals[-1].round != "comparison" or remaining_seconds < MIN_CONTINUATION_FRACTION * (
        job.spec.final.time or 0
    ):
        return None
    return select_best_model(job, [trial for trial in finals if trial.state == "completed"])


def select_best_model(job: Job, finals: Sequence[TrialT]) -> TrialT:
    """Return the best of the completed `finals` on validation, among those within the limits."""

    def get_rank(trial: Trial) -> tuple[float, float]:
        score = smooth_reward(
            Reward(metric=job.spec.reward.metric), job.get_score(trial.metrics), trial.metrics
        )
        return -max(1, job.spec.limits.get_max_limit_ratio(trial.cost)), score

    return max(finals, key=get_rank)


def is_improvement(job: ResolvedJob, continuation: Trial, parent: Trial) -> bool:
    """Return whether `continuation` replaces `parent`, which it does unless it is clearly worse or failed."""
    margin = 0.5 / math.sqrt(job.get_final_recipe().val_images)  # the largest standard error of an accuracy
    is_completed = continuation.state == "completed"
    return is_completed and job.get_score(continuation.metrics) + margin >= job.get_score(parent.metrics)
