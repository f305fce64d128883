"""Asynchronous successive halving, and the calibration of proxy rewards on the promoted trials."""

import heapq
import math
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple, Self

import numpy as np

from nasmith.schemas.job_spec import JobSpec, Recipe, Reward
from nasmith.schemas.resolved import ResolvedRecipe
from nasmith.tasks.registry import TASKS

PROXY_SPEEDUP = 2.5
"""The approximate ratio of the full network's training time to the proxy network's."""
PRIOR_STD = np.array([0.3, 0.1, 0.01])
"""The standard deviations of the weights in `Task.calibration_prior`."""
NOISE_STD = 0.012
RECENT_RESULT_COUNT = 256


def get_level_recipe(spec: JobSpec, level: int) -> ResolvedRecipe:
    """Return the recipe for `level`: the proxy recipe at level 0, and a shortened final recipe above it.

    It covers all training up to `level`. With a cached backbone, which is much faster, every level
    uses the proxy recipe with more epochs.
    """
    proxy, final = ResolvedRecipe.from_recipe(spec.proxy), ResolvedRecipe.from_recipe(spec.final, epochs=1)
    if level == 0:
        return proxy
    speedup = PROXY_SPEEDUP if spec.proxy.space or spec.proxy.method == "probe" else 1
    sample_count = proxy.images * proxy.epochs * spec.halving.factor**level / speedup
    if proxy.backbone == "cached":
        return proxy.model_copy(update={"epochs": sample_count / proxy.images})
    images = min(final.images, max(final.batch_size, round(sample_count)))
    val_images = min(final.val_images, proxy.val_images * 2**level)
    epochs = sample_count / images
    return final.model_copy(update={"images": images, "epochs": epochs, "val_images": val_images})


def can_continue(spec: JobSpec, level: int, recipe: Recipe) -> bool:
    """Return whether training with `recipe` can start from the weights of a search trial at `level`."""
    is_other_network = level == 0 and (spec.proxy.space or spec.proxy.method == "probe")
    is_cached = get_level_recipe(spec, level).backbone == "cached"
    return not is_other_network and is_cached == (recipe.backbone == "cached")


class ProxyResult(NamedTuple):
    """The result of an architecture at level 0."""

    reward: float
    loss: float | None
    params: int | None
    cost_terms: float = 0.0
    """The part of the reward that does not depend on training."""

    @classmethod
    def from_metrics(
        cls, config: Reward, reward: float, metrics: Mapping[str, float], params: int | None
    ) -> Self:
        """Return the result of a trial whose `reward` was computed from `metrics` with `config`."""
        metric = metrics.get(config.metric or "accuracy")
        cost_terms = 0.0 if metric is None else reward - config.scale * metric
        return cls(reward, metrics.get("loss"), params, cost_terms)


class Calibration:
    """Predicts the level 1 reward, up to a constant, by Bayesian linear regression on proxy results.

    Proxy accuracy is noisy and favors small networks, which converge sooner. The loss is less noisy, and the
    parameter count corrects that bias.
    """

    def __init__(self, spec: JobSpec, results: Sequence[ProxyResult] = (), rewards: Sequence[float] = ()):
        """Fit the weights to the proxy `results` of promoted architectures and their level 1 `rewards`."""
        scale, metric = spec.reward.scale, spec.reward.metric or "accuracy"
        units = np.array([1, scale, scale])
        task = next(task for task in TASKS.values() if metric in task.metrics)
        self.weights, self._offset = np.array(task.calibration_prior) * units, 0.0
        if rewards:
            x = np.array([_get_features(result) for result in results])
            y = np.array(rewards) - [result.cost_terms for result in results]
            scaled = (x - x.mean(0)) * PRIOR_STD * units / (NOISE_STD * scale)
            residual = (y - y.mean() - (x - x.mean(0)) @ self.weights) / (NOISE_STD * scale)
            step = np.linalg.solve(scaled.T @ scaled + np.eye(3), scaled.T @ residual) * PRIOR_STD * units
            # Outliers must not flip the signs of the weights of the metric and the loss.
            self.weights = np.clip(self.weights + step, [0, -np.inf, -np.inf], [np.inf, 0, np.inf])
            self._offset = float((y - x @ self.weights).mean())

    def __call__(self, result: ProxyResult) -> float:
        if result.loss is None:
            return result.reward
        return float(np.dot(self.weights, _get_features(result)) + self._offset + result.cost_terms)


def _get_features(result: ProxyResult) -> tuple[float, float, float]:
    return result.reward - result.cost_terms, result.loss or 0.0, math.log(result.params or 1)


class SuccessiveHalving:
    """Every architecture's results by level. The state depends only on the results and their order."""

    def __init__(self, spec: JobSpec, start_keys: Sequence[str] = ()) -> None:
        """`start_keys` are the keys of the architectures in `Space.starts`."""
        self._spec, self._start_keys = spec, start_keys
        self._proxy_results: dict[str, ProxyResult] = {}
        self._rewards: list[dict[str, float]] = [{} for _ in range(spec.halving.levels)]
        """Rewards by level and key. Those at level 0 are calibrated."""
        self._promoted_keys: list[set[str]] = [set() for _ in range(spec.halving.levels)]
        self._promoted_result_count, self._next_refit_count = 0, 0.0
        self._calibration = Calibration(spec)
        self._measured_rewards: dict[str, float] = {}
        self.revision = 0
        """Incremented whenever the calibrated rewards of earlier results change."""

    def add_proxy_result(self, key: str, result: ProxyResult) -> None:
        self._proxy_results[key] = result
        self._rewards[0][key] = self._calibration(result)

    def mark_promoted(self, key: str, level: int) -> None:
        """Record that the architecture `key` has a trial at `level`, in any state."""
        self._promoted_keys[level].add(key)

    def add_promoted_result(self, key: str, level: int, reward: float) -> None:
        """Record the `reward` of the architecture `key` at a `level` above 0."""
        self._rewards[level][key] = reward
        self._promoted_result_count += 1
        # The interval between refits grows, because the agent is rebuilt after each.
        if self._promoted_result_count >= self._next_refit_count:
            self._next_refit_count = self._promoted_result_count * 1.2
            self._refit_calibration()

    def get_calibrated_reward(self, key: str) -> float:
        """Return the calibrated reward of the architecture `key`, on the scale of level 1.

        Uses its result at the highest level as of the last refit, or else its calibrated level 0 result.
        """
        return self._measured_rewards.get(key, self._rewards[0][key])

    def to_proxy_reward(self, calibrated_reward: float) -> float:
        """Convert `calibrated_reward` to a level 0 reward, by linear regression on the recent results."""
        if not (keys := list(islice(reversed(self._proxy_results), RECENT_RESULT_COUNT))):
            return calibrated_reward
        x, y = np.array([(self._rewards[0][key], self._proxy_results[key].reward) for key in keys]).T
        slope = np.cov(x, y, bias=True)[0, 1] / x.var() if np.ptp(x) else 1
        return float(y.mean() + slope * (calibrated_reward - x.mean()))

    def get_next_promotion(self, max_level: int, *, is_finishing: bool = False) -> tuple[str, int] | None:
        """Return the key and level of the next promotion up to `max_level`, preferring higher levels.

        Unless `is_finishing`, a level takes at most 1 / `halving.factor` of the trials below it.
        A search that keeps improving would otherwise promote most of them.
        """
        for level in range(min(max_level, len(self._rewards) - 1), 0, -1):
            rewards, promoted = self._rewards[level - 1], self._promoted_keys[level]
            promotion_count = len(rewards) // self._spec.halving.factor
            # A single promoted trial could not be compared with another.
            if promotion_count > 1 and (is_finishing or len(promoted) < promotion_count):
                best, *others = heapq.nlargest(promotion_count, rewards, key=rewards.__getitem__)
                # Short runs overrate shallow networks, so the best start is promoted to every level.
                start_keys = [key for key in self._start_keys if key in rewards]
                for key in (best, *heapq.nlargest(1, start_keys, key=rewards.__getitem__), *others):
                    if key not in promoted:
                        return key, level
        return None

    def _refit_calibration(self) -> None:
        measured, results = dict(self._rewards[1]), self._proxy_results
        self._calibration = Calibration(self._spec, [results[key] for key in measured], [*measured.values()])
        self._rewards[0] = {key: self._calibration(result) for key, result in results.items()}
        for rewards in filter(None, self._rewards[2:]):
            mean_gain = np.mean([reward - measured[key] for key, reward in rewards.items()])
            measured |= {key: float(reward - mean_gain) for key, reward in rewards.items()}
        self._measured_rewards = measured
        self.revision += 1
