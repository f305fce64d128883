"""Stores the best trials' weights, which longer training continues, or replaces if it scores lower."""

from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor

from nasmith.export import latency
from nasmith.jobs.final_rounds import count_inherited_samples
from nasmith.jobs.strategies import get_strategy
from nasmith.schemas.resolved import ResolvedRecipe
from nasmith.schemas.trial import KEPT_WEIGHTS_PER_LEVEL, Trial, WeightsSource, format_trial_id
from nasmith.search.profiling import profile_network
from nasmith.space import Space
from nasmith.training.initializers import InheritedWeights
from nasmith.training.trainer_factory import FitResult, NetworkTrainer
from nasmith.utils.tensors import serialize_tensors
from nasmith_worker.trials.context import TrialContext

MAX_REVALIDATED_TRIALS = 4


class RestoredTrial(NamedTuple):
    """A search trial's network with its weights, and its metrics on final training's validation images."""

    source: WeightsSource
    space: Space[Any]
    trainer: NetworkTrainer
    metrics: dict[str, float]


def store_weights_if_best(context: TrialContext, result: FitResult) -> None:
    """Upload the weights in `result` if its validation score is among the best of the trial's level."""
    client, job, trial = context.client, context.job, context.trial
    if result.weights and (job.spec.final.enabled or trial.level + 1 < job.spec.halving.levels):
        scores = [job.get_score(t.metrics) for t in client.list_weights(job.id) if t.level == trial.level]
        if sum(score >= job.get_score(result.metrics) for score in scores) < KEPT_WEIGHTS_PER_LEVEL:
            client.put_file(trial, "weights", serialize_tensors(result.weights))


def load_parent_weights(context: TrialContext, recipe: ResolvedRecipe) -> InheritedWeights | None:
    """Return the weights from which the trial continues with `recipe`, or None if it starts from its own."""
    job, trial = context.job, context.trial
    if not trial.parent:
        return None
    if get_strategy(job.spec).shares_weights:
        return InheritedWeights(load_weights(context, trial))
    parent = context.client.get_trial(trial.parent)
    sample_count = count_inherited_samples(job, parent, recipe)
    if 0 < sample_count < recipe.epochs * recipe.images and (weights := load_weights(context, parent)):
        return InheritedWeights(weights, sample_count)
    return None


def load_weights(context: TrialContext, trial: Trial) -> dict[str, Tensor]:
    """Download the weights of `trial`, if it has any. Trial 1 has shared weights, prefixed by task."""
    client, prefix = context.client, ""
    if get_strategy(context.job.spec).shares_weights:
        trial, prefix = client.get_trial(format_trial_id(trial.job, 1)), f"{trial.task}."
    weights = safetensors.torch.load(content) if (content := client.get_file(trial, "weights")) else {}
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


def find_better_trial(context: TrialContext, score: float) -> RestoredTrial | None:
    """Return the best search trial within the limits that beats the winner's validation `score`, if any.

    Trials were validated on subsets, so those that may beat `score` are validated again on the full set.
    """
    client, factory, job, parent_id = context.client, context.factory, context.job, context.trial.parent
    strategy, limits, final_recipe = get_strategy(job.spec), job.spec.limits, job.get_final_recipe()
    subnets = [client.get_trial(parent_id)] if strategy.shares_weights and parent_id else []
    best = None
    for trial in subnets or client.list_weights(job.id)[:MAX_REVALIDATED_TRIALS]:
        recipe, encoding = strategy.get_trial_recipe(job.spec, trial.level), trial.encoding
        is_subset = recipe.val_images != final_recipe.val_images
        margin = is_subset * recipe.val_images**-0.5  # two standard errors of an accuracy
        if job.get_score(trial.metrics) + margin <= score:
            continue
        space = factory.space if trial.level else factory.proxy_space
        cost = profile_network(space, encoding)
        if limits.latency_ms:
            latency_ms = latency.measure_latency(
                space, encoding, limits.device, limits.latency_ms, job.latency_model
            )
            cost = cost._replace(latency_ms=latency_ms)
        if limits.describe_violations(cost):
            continue
        # A trial on a cached backbone has no backbone weights, so it gets the pretrained ones.
        backbone = "frozen" if recipe.backbone == "cached" else recipe.backbone
        recipe = recipe.model_copy(update={"val_images": final_recipe.val_images, "backbone": backbone})
        inherited = InheritedWeights(load_weights(context, trial))
        trainer = factory.create_trainer(space, encoding, recipe, trial.seed, inherited=inherited)
        metrics = factory.validate(trainer, lambda _: context.progress(1))
        if job.get_score(metrics) > score:
            source = WeightsSource(
                trial=trial.id,
                space=job.spec.space.with_config(space.config),
                encoding=encoding,
                key=trial.key,
                params=cost.params,
                macs=cost.macs,
                epochs=recipe.epochs * recipe.images / final_recipe.images,
            )
            best, score = RestoredTrial(source, space, trainer, metrics), job.get_score(metrics)
    return best
