"""Plans final training: which networks to train, and for how many epochs."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from nasmith.errors import LimitError
from nasmith.jobs.baselines import estimate_cost, identify_design, parse_design, select_baselines
from nasmith.jobs.comparison import is_long_enough
from nasmith.jobs.final_rounds import count_inherited_samples, get_epoch_limit, resizes_finalists
from nasmith.jobs.input_size import fit_input_size
from nasmith.jobs.strategies import get_strategy
from nasmith.schemas.job import Job
from nasmith.schemas.job_spec import Plugin
from nasmith.schemas.trial import Trial
from nasmith.schemas.worker import Finalist, FinalTrainingPlan
from nasmith.search.profiling import profile_network
from nasmith.space import Design, Encoding, Space
from nasmith.training.trainer_factory import NetworkTrainer, TrainerFactory, translate_oom_errors
from nasmith.utils.heartbeat import Progress

MIN_FINAL_SECONDS = 30
"""Without a time budget, final training takes as long as the search did, but at least this long."""
TIMING_SECONDS = 0.7
"""The minimum duration of the measurement of a finalist's step time."""
PLANNED_TIME_FRACTION = 0.92
"""The fraction of the remaining time that the plan uses. The rest is a margin for slower steps."""
COMPARISON_FRACTION = 0.12
"""The fraction of final training's time in which the winner and its baseline are both trained."""
MIN_EXTENSION_FACTOR = 1.25
"""The comparison's epochs are at least this multiple of those that the winner had in the search."""
MAX_FINALIZATION_FRACTION = 0.25
"""If testing and exporting take more of the time than this, they run only once, for both models."""


def plan_final_training(
    job: Job, winners: Sequence[tuple[TrainerFactory, Trial | None]], worker_count: int, progress: Progress
) -> FinalTrainingPlan:
    """Return the finalists and their epochs. `winners` has each task's search trial, or None for `train`.

    In a timed job, the winner trains until the deadline, after a short comparison with its baseline if that
    is long enough for a verdict. Otherwise all finalists train for `final.epochs`, or for the most epochs
    that `worker_count` workers can complete in final training's time.
    """
    started_at, finalists, timed_networks, spec = time.monotonic(), list[Finalist](), [], job.spec
    is_timed = bool(spec.budget.time) and not spec.final.epochs and not get_strategy(spec).shares_weights
    for factory, trial in winners:
        for finalist, space in _iterate_finalists(factory, trial, progress):
            progress(0)
            if finalist.role == "baseline" and spec.final.baselines == "all":
                finalist = finalist.model_copy(update={"role": "extra"})
            if finalist.role != "extra":
                timed_networks.append((factory, space, finalist.encoding))
            finalists.append(finalist)
    if spec.final.epochs or (is_timed and len(timed_networks) == 1):
        return FinalTrainingPlan(finalists=finalists, epochs=spec.final.epochs)

    timings = [_measure_training_seconds(*network, progress) for network in timed_networks]
    epoch_seconds, finalization_seconds = (
        max(*column, sum(column) / max(1, worker_count)) for column in zip(*timings, strict=True)
    )
    seconds = spec.final.time or max(MIN_FINAL_SECONDS, job.elapsed)
    if spec.budget.time:
        remaining_seconds = spec.budget.time - job.elapsed - (time.monotonic() - started_at)
        seconds = remaining_seconds if is_timed else min(seconds, remaining_seconds)
    factory, trial = winners[0]
    max_epochs = get_epoch_limit(spec, factory.space)
    epochs = min(max_epochs, PLANNED_TIME_FRACTION * (seconds - finalization_seconds) / epoch_seconds)
    if is_timed and trial and finalization_seconds < MAX_FINALIZATION_FRACTION * seconds:
        recipe = factory.job.get_final_recipe()
        inherited_epochs = count_inherited_samples(factory.job, trial, recipe) / recipe.images
        short_epochs = max(COMPARISON_FRACTION * epochs, MIN_EXTENSION_FACTOR * inherited_epochs)
        if not is_long_enough(recipe, _round_epochs(short_epochs)):
            return FinalTrainingPlan(finalists=finalists[:1], epochs=None, omits_baseline=True)
        if short_epochs < epochs / 2:
            return FinalTrainingPlan(finalists=finalists, epochs=_round_epochs(short_epochs), continues=True)
    return FinalTrainingPlan(finalists=finalists, epochs=_round_epochs(epochs))


def _round_epochs(epochs: float) -> float:
    return max(0.1, round(epochs, 1))


def estimate_finalization_seconds(
    factory: TrainerFactory, trainer: NetworkTrainer, exit_count: int, step_seconds: float
) -> float:
    """Estimate the seconds needed after the last step for validation, testing and export.

    `step_seconds` is the duration of one training step. A validation image is assumed to cost a third of
    a training image, and a test image a whole one. The total is multiplied by `max(1, exit_count)`.
    """
    image_count = trainer.recipe.val_images / 3 + len(factory.dataset.splits["test"])
    if trainer.recipe.backbone == "frozen":  # a training step is then mostly a forward pass
        image_count *= 2
    export_seconds = factory.space.get_training_defaults().export_seconds
    return (export_seconds + step_seconds * image_count / trainer.batch_size) * max(1, exit_count)


def _iterate_finalists(
    factory: TrainerFactory, trial: Trial | None, progress: Progress
) -> Iterator[tuple[Finalist, Space[Any]]]:
    """Yield the winner, from `trial` or `spec.train`, and then each different baseline, with their spaces."""
    job, strategy = factory.job, get_strategy(factory.job.spec)
    winner = Design(job.spec.space.name, job.spec.space.settings, trial.encoding if trial else job.spec.train)
    latencies: dict[str, float] = {}
    if trial and resizes_finalists(job):
        winner, latencies["winner"] = fit_input_size(job, winner, progress)
    winner_cost = estimate_cost(job, winner)
    if not strategy.has_search and (violations := job.spec.limits.describe_violations(winner_cost)):
        raise LimitError(f"the architecture in `train` exceeds `limits`: {violations}")
    baselines = select_baselines(job, factory.space, winner_cost, is_contender=trial is not None)
    is_contender = trial and job.spec.limits.latency_ms and job.spec.final.baselines == "one"
    if is_contender and (main := next(iter(baselines), None)):
        # The main baseline may be delivered only if it is measured within the limit.
        baselines[main], latencies[main] = fit_input_size(job, baselines[main], progress)
    duplicates = (k for k, v in baselines.items() if identify_design(job, v) == identify_design(job, winner))
    same_as = next(duplicates, None)
    for index, (label, design) in enumerate({"winner": winner, **baselines}.items()):
        if label == same_as:
            continue
        space, design_encoding = parse_design(job, design)
        cost = profile_network(space, design_encoding)
        finalist = Finalist(
            parent=trial.id if trial and not index else None,
            latency_ms=latencies.get(label),
            label=label,
            role=("winner", "baseline", "extra")[min(index, 2)],
            same_as=None if index else same_as,
            task=space.problem.task if strategy.shares_weights else None,
            space=Plugin(name=design.space).with_config(space.config) if index else None,
            encoding=design_encoding,
            key=space.key(design_encoding),
            params=cost.params,
            macs=cost.macs,
        )
        yield finalist, space


def _measure_training_seconds(
    factory: TrainerFactory, space: Space[Any], encoding: Encoding, progress: Progress
) -> tuple[float, float]:
    """Time a few training steps of `encoding`, and return the seconds of one epoch and of finalization."""
    recipe = factory.job.get_final_recipe(space.get_training_defaults().max_epochs)
    with translate_oom_errors():
        trainer = factory.create_trainer(space, encoding, recipe, seed=0)
        trainer.run(2)  # warm-up
        started_at = time.monotonic()
        while trainer.step < min(4, trainer.total_steps) or time.monotonic() < started_at + TIMING_SECONDS:
            progress(0.5)
            if trainer.step == trainer.total_steps:
                break
            trainer.run(trainer.step + 1)
    step_seconds = (time.monotonic() - started_at) / (trainer.step - 2)
    exit_count = len(space.get_exit_costs(encoding))
    finalization_seconds = estimate_finalization_seconds(factory, trainer, exit_count, step_seconds)
    return step_seconds * trainer.epoch_steps, finalization_seconds
