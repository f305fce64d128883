"""A search trial: short training at one level of successive halving."""

from nasmith.search.reward import compute_reward
from nasmith.search.successive_halving import get_level_recipe
from nasmith_worker.trials.context import TrialContext, TrialResult
from nasmith_worker.trials.weights import load_parent_weights, store_weights_if_best


def run_search_trial(context: TrialContext) -> TrialResult:
    trial, factory, spec = context.trial, context.factory, context.job.spec
    inherited = load_parent_weights(context, get_level_recipe(spec, trial.level))
    result = factory.fit_level(trial.encoding, trial.seed, trial.level, context.progress, inherited)
    store_weights_if_best(context, result)
    reward = compute_reward(spec.reward, result.metrics, trial.macs or 0, factory.space, trial.encoding)
    return TrialResult(reward=reward, metrics=result.metrics, curve=result.curve or None)
