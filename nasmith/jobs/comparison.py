"""Compares the winner with its baselines on the test images."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from nasmith.jobs.final_rounds import is_improvement, select_best_model
from nasmith.jobs.strategies import get_strategy
from nasmith.schemas.cost import Cost, Limits
from nasmith.schemas.resolved import ResolvedJob, ResolvedRecipe
from nasmith.schemas.results import Comparison, Interval, JackknifeStatistics, ModelResult, Verdict
from nasmith.schemas.trial import Trial
from nasmith.utils.statistics import (
    CorrectMasks,
    compute_accuracy_interval,
    compute_jackknife_interval,
    compute_paired_interval,
)
from nasmith.utils.units import format_metric_name

MAX_COST_RATIO = 1.5
"""A baseline is comparable if its cost is within this factor of the winner's."""
EPOCH_TOLERANCE = 0.02
"""The relative difference in epochs that still counts as equal training."""
MIN_STEPS = 200
"""Training shorter than both this and one epoch compares initializations, not architectures."""


Evidence = CorrectMasks | JackknifeStatistics
"""A model's per-image test results, or its jackknife statistics if the metric is not a mean over images."""


def compute_cost_ratio(limits: Limits, winner: Cost, baseline: Cost) -> float:
    """Return the geometric mean of the baseline's costs divided by the winner's.

    It covers each cost that has a limit, and multiply-adds unless latency has one.
    """
    names = {*limits.get_active_limits(), "latency_ms" if limits.latency_ms else "macs"}
    return statistics.geometric_mean((getattr(baseline, n) or 1) / (getattr(winner, n) or 1) for n in names)


def is_comparable_cost(limits: Limits, winner: Cost, baseline: Cost) -> bool:
    return 1 / MAX_COST_RATIO <= compute_cost_ratio(limits, winner, baseline) <= MAX_COST_RATIO


def is_long_enough(recipe: ResolvedRecipe, epochs: float) -> bool:
    """Return whether `epochs` of `recipe` support a verdict."""
    return epochs >= 1 or epochs * (recipe.images // recipe.batch_size) >= MIN_STEPS


def compare_models(job: ResolvedJob, finals: Sequence[tuple[Trial, Evidence]]) -> Comparison:
    """Return the result of one task's `finals`, which start with the winner. A baseline may have failed.

    If the last of them continues another, the verdict is from before that.
    """
    finals, continuations = (
        [f for f in finals if (f[0].round == "continuation") == flag] for flag in (False, True)
    )
    winner, *baselines = (trial for trial, _ in finals)
    results = {trial.id: _score_model(job, trial, e) for trial, e in finals if trial.state == "completed"}
    for trial, evidence in finals[1:]:
        if result := results.get(trial.id):
            result.lead = results[winner.id].score - result.score
            result.lead_interval = _compute_difference_interval(job, finals[0][1], evidence, result.lead)

    metric_label = (
        f"{'validation' if job.data.model_labelled_by else 'test'} {format_metric_name(job.metric)}"
    )
    reasons = {trial.id: _explain_incomparability(job, winner, trial) for trial in baselines}
    comparable = [results[trial_id] for trial_id, reason in reasons.items() if not reason]
    verdict: Verdict | None = None
    reason, note, compared_at_epochs = None, winner.note or {}, None
    sentences = (
        []
        if continuations
        else [f"{metric_label[0].upper()}{metric_label[1:]} is {results[winner.id].score:.1%}."]
    )
    if comparable:
        verdict, sentence = _decide_verdict(max(comparable, key=lambda result: result.score), metric_label)
        compared_at_epochs = winner.epochs
        sentences = [sentence, "The interval covers the choice of images, but not the training seed."]
    elif "same_as" in note:
        reason = f"the winner is the baseline {note['same_as']} itself, which was trained once"
    elif baselines:
        reason = reasons[baselines[0].id]
    elif "no_baseline" in note:
        reason = "the time budget was too short to train a baseline as well; --compare adds one outside it"
    if reason:
        verdict = "inconclusive"
        sentences.append(f"The comparison is inconclusive: {reason}.")
    elif "same_as" in note:
        sentences.append(f"The winner is the baseline {note['same_as']} itself, which was trained once.")
    failures = (reasons[trial.id] for trial in baselines if trial.id not in results)
    sentences += [f"{failure}." for failure in failures if failure != reason]
    contenders = [trial for trial in baselines if trial.id in results and get_strategy(job.spec).has_search]
    delivered = select_best_model(job, [winner, *contenders])
    for trial, evidence in continuations:
        leader = next(t for t in (winner, *baselines) if t.label == trial.label)
        if is_improvement(job, trial, leader):
            leads = results[leader.id].model_dump(include={"lead", "lead_interval"})
            results[leader.id] = result = _score_model(job, trial, evidence).model_copy(update=leads)
            delivered, note = leader, trial.note or {}
            sentences.append(
                f"The leader on validation, {leader.label}, was then trained from {leader.epochs:.3g} "
                f"to {result.epochs:.3g} epochs, and is delivered at {result.score:.1%} {metric_label}."
            )
        else:
            sentences.append(
                f"Further training of {leader.label} was discarded: {trial.error or 'it scored lower'}."
            )
    if source := note.get("weights_from"):
        sentences.append(
            f"The winner has the weights of trial {source}, which beat final training on validation."
        )
    if delivered is not winner and results[delivered.id].trial == delivered.id:
        sentences.append(
            f"The job delivers {delivered.label}, at {results[delivered.id].score:.1%} {metric_label}, "
            "because it is the best on validation; export the other with --model winner."
        )
    if duplicate_count := job.data.splits[job.data.held_out_split].duplicates:
        sentences.append(f"Held-out images not scored, as duplicates of other splits: {duplicate_count:,}.")
    if job.data.model_labelled_by:
        sentences.append("That is agreement with a teacher: model-labelled data gives no test score.")
    return Comparison(
        metric=job.metric,
        verdict=verdict,
        reason=reason,
        compared_at_epochs=compared_at_epochs,
        duplicates_excluded=duplicate_count,
        delivered=results[delivered.id].label,
        summary=" ".join(sentences),
        models=list(results.values()),
        task=job.data.task,
    )


def _score_model(job: ResolvedJob, trial: Trial, evidence: Evidence) -> ModelResult:
    """Return the held-out score of the completed `trial`, with the interval that its `evidence` gives."""
    score = job.get_score(trial.test_metrics or trial.metrics)
    fields = trial.model_dump(include={"label", "params", "macs", "latency_ms", "epochs"})
    if isinstance(evidence, JackknifeStatistics):
        interval = compute_jackknife_interval(score, evidence.jackknife, 0)
        fields |= {"per_class": evidence.per_class, "exits": evidence.exits}
    else:
        counts = job.data.splits[job.data.held_out_split].per_class
        interval = compute_accuracy_interval(evidence, counts, job.metric == "balanced_accuracy")
        recalls = [mask.bit_count() / n if n else None for mask, n in zip(evidence, counts, strict=True)]
        fields["per_class"] = recalls
    violations = job.spec.limits.describe_violations(trial.cost) or None
    return ModelResult(**fields, trial=trial.id, score=score, interval=interval, over_limits=violations)


def _compute_difference_interval(
    job: ResolvedJob, winner: Evidence, baseline: Evidence, difference: float
) -> Interval:
    """Return the paired interval of `difference`, the winner's score minus the baseline's."""
    if isinstance(winner, JackknifeStatistics) and isinstance(baseline, JackknifeStatistics):
        jackknife = np.subtract(winner.jackknife, baseline.jackknife).tolist()
        return compute_jackknife_interval(difference, jackknife, -1)
    assert not isinstance(winner, JackknifeStatistics) and not isinstance(baseline, JackknifeStatistics)
    class_counts = job.data.splits[job.data.held_out_split].per_class
    return compute_paired_interval(winner, baseline, class_counts, job.metric == "balanced_accuracy")


def _explain_incomparability(job: ResolvedJob, winner: Trial, baseline: Trial) -> str | None:
    """Return why `baseline` supports no verdict on `winner`, or None if it supports one."""
    if baseline.state != "completed":
        return f"{baseline.label} could not be trained: {baseline.error}"
    if "weights_from" in (winner.note or {}):
        return f"the winner's weights are from the search, so {baseline.label} had different training"
    if get_strategy(job.spec).shares_weights:
        return f"the winner started from the supernet's weights, and {baseline.label} did not"
    epochs, baseline_epochs, recipe = winner.epochs or 0, baseline.epochs or 0, job.get_final_recipe()
    if not math.isclose(epochs, baseline_epochs, rel_tol=EPOCH_TOLERANCE):
        durations = f"{epochs:.3g} epochs and {baseline.label} for {baseline_epochs:.3g}"
        return f"time ran out, so the winner trained for {durations}"
    if not is_long_enough(recipe, epochs):
        return f"the models trained for only {round(epochs * (recipe.images // recipe.batch_size))} steps"
    if not is_comparable_cost(job.spec.limits, winner.cost, baseline.cost):
        ratio = compute_cost_ratio(job.spec.limits, winner.cost, baseline.cost)
        return f"{baseline.label} costs {ratio:.2g} times as much as the winner"
    return None


def _decide_verdict(baseline: ModelResult, metric_label: str) -> tuple[Verdict, str]:
    """Return the verdict that the paired interval against `baseline` gives, and a sentence that states it."""
    assert baseline.lead is not None and baseline.lead_interval
    low, high = baseline.lead_interval
    verdict: Verdict = "better" if low > 0 else "worse" if high < 0 else "tie"
    verb = {"better": "beats", "tie": "ties with", "worse": "loses to"}[verdict]
    return verdict, (
        f"After {baseline.epochs:.3g} epochs each, the winner {verb} {baseline.label}: "
        f"{100 * baseline.lead:+.1f} points of {metric_label} "
        f"(95% interval {100 * low:+.1f} to {100 * high:+.1f})."
    )
