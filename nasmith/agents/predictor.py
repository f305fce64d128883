"""Predicts the rank of an architecture's reward among the results so far."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

from nasmith.agents import Candidate, Context, Proposal, Result
from nasmith.agents.features import Array, FeatureExtractor
from nasmith.agents.gaussian_process import Kernel, Posterior, TrainingData
from nasmith.agents.moves import trace
from nasmith.agents.threads import use_single_thread
from nasmith.space import Encoding

MAX_RESULTS, MAX_KERNEL_RESULTS, MAX_PENDING = 256, 96, 64
"""The maximum numbers of results in a model, results in a fit of the kernel, and pending trials."""
MAX_CACHED_VALUES = 2**22
SIZE_PRIOR = 0.5
"""The slope of the prior mean: the increase in score for one standard deviation of network size."""


class Point(NamedTuple):
    candidate: Candidate
    vector: Array


class Observation(NamedTuple):
    result: Result
    point: Point
    score: float
    """The normal score of the reward: its rank, transformed to a standard normal distribution."""


class ScoreModel:
    """The posterior distribution of normal scores, given `observations` and the `pending` points."""

    def __init__(
        self,
        kernel: Kernel,
        features: FeatureExtractor,
        observations: list[Observation],
        pending: list[Point],
    ) -> None:
        self.observations, self._features = observations, features
        data = _create_training_data(features, observations)
        self._posterior = Posterior(kernel, data, _stack_vectors(features, pending))
        pairs = ((score, r.reward) for r, _, score in observations if r.reward is not None and not r.borrowed)
        self._score_rewards = sorted(pairs)

    def predict(self, points: Sequence[Point]) -> tuple[Array, Array]:
        """Return the mean and standard deviation of the score of each of `points`."""
        x = _stack_vectors(self._features, points)
        mean, deviation = self._posterior.predict(x)
        return mean + SIZE_PRIOR * x @ self._features.size_direction, deviation

    def interpolate_reward(self, score: float) -> float | None:
        """Return the reward for `score`, clamped to the observed range, or None if there is no reward yet."""
        if not (pairs := self._score_rewards):
            return None
        index = min(int(np.searchsorted([s for s, _ in pairs], score)), len(pairs) - 1)
        (low, low_reward), (high, high_reward) = pairs[max(index - 1, 0)], pairs[index]
        fraction = min((score - low) / (high - low), 1.0) if high > low else 1.0
        return float((1 - fraction) * low_reward + fraction * high_reward)


def _stack_vectors(features: FeatureExtractor, points: Sequence[Point]) -> Array:
    return np.array([point.vector for point in points]).reshape(len(points), len(features.column_groups))


def _create_training_data(features: FeatureExtractor, observations: list[Observation]) -> TrainingData:
    x = _stack_vectors(features, [o.point for o in observations])
    y = np.array([o.score for o in observations]) - SIZE_PRIOR * x @ features.size_direction
    return TrainingData(x, y, np.array([o.result.borrowed for o in observations], dtype=float))


class Predictor:
    """Fits models on demand. They depend only on the results and their order."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.results: list[Result] = []
        self._rewards: list[float] = []
        self._is_warm_start: list[bool] = []
        self._get_kernel = lru_cache(1)(self._fit_kernel)

    @cached_property
    def features(self) -> FeatureExtractor:
        return FeatureExtractor(self._context)

    @cached_property
    def _get_cached_point(self) -> Callable[[str], Point]:
        """`_compute_point` with an LRU cache, which has fewer entries if feature vectors are long."""
        size = min(2048, max(2 * MAX_RESULTS, MAX_CACHED_VALUES // max(len(self.features.column_groups), 1)))
        return lru_cache(size)(self._compute_point)

    def add_results(self, results: Sequence[Result]) -> None:
        self.results += results
        self._rewards += [-np.inf if result.reward is None else result.reward for result in results]
        self._is_warm_start += [result.borrowed for result in results]

    def get_point(self, encoding: Encoding) -> Point:
        return self._get_cached_point(json.dumps(encoding))

    def fit_model(self, pending: Sequence[Candidate] = ()) -> ScoreModel:
        """Return the model for the results and the `pending` trials. Call it within `use_single_thread`."""
        # The kernel is refitted whenever the number of results has grown by a fifth.
        count = 0
        while (next_count := count + max(count // 5, 2)) <= len(self.results):
            count = next_count
        points = [self.get_point(candidate.encoding) for candidate in pending[-MAX_PENDING:]]
        observations = self._select_observations(len(self.results), MAX_RESULTS)
        return ScoreModel(self._get_kernel(count), self.features, observations, points)

    def predict_results(self, proposals: Sequence[Proposal]) -> list[Result]:
        """Return `proposals` as results with predicted rewards, or nothing before the first real reward."""
        with use_single_thread():
            model, points = self.fit_model(), [self.get_point(proposal.encoding) for proposal in proposals]
            rewards = [model.interpolate_reward(score) for score in model.predict(points)[0]]
        results = []
        for (encoding, note), point, reward in zip(proposals, points, rewards, strict=True):
            if reward is not None:
                is_feasible = self._get_ratio(point.candidate) <= 1
                results.append(Result(Candidate(encoding, "", note=note), reward if is_feasible else None))
        return results

    def _get_ratio(self, candidate: Candidate) -> float:
        return self._context.limits.get_max_limit_ratio(candidate.cost)

    def _compute_point(self, encoding_json: str) -> Point:
        encoding, space = json.loads(encoding_json), self._context.space
        candidate = Candidate(encoding, space.key(encoding), self._context.cost(encoding))
        return Point(candidate, self.features(encoding, trace(space, encoding), candidate.cost))

    def _fit_kernel(self, count: int) -> Kernel:
        if count <= 5:
            return Kernel(self.features)
        observations = self._select_observations(count, MAX_KERNEL_RESULTS)
        return Kernel(self.features).fit(_create_training_data(self.features, observations))

    def _select_observations(self, count: int, limit: int) -> list[Observation]:
        """Return up to `limit` of the first `count` results: this search's, then the warm start's.

        Each group is in descending order of reward.
        """
        rewards, is_warm_start = np.array(self._rewards[:count]), np.array(self._is_warm_start[:count], bool)
        observations: list[Observation] = []
        for indices in np.flatnonzero(~is_warm_start), np.flatnonzero(is_warm_start):
            selected = indices[_select_indices(rewards[indices], limit - len(observations))]
            results = [self.results[i] for i in selected]
            points = [self.get_point(result.candidate.encoding) for result in results]
            scores = self._compute_scores(results, rewards[selected])
            observations += map(Observation, results, points, scores)
        return observations

    def _compute_scores(self, results: Sequence[Result], rewards: Array) -> Array:
        if len(results) < 2:
            return np.zeros(len(results))
        ranks, failed = rankdata(rewards), np.flatnonzero(np.isinf(rewards))
        # Failures rank lowest, ordered by their excess over the limits, which guides the search back inside.
        ranks[failed] = rankdata([-max(self._get_ratio(results[i].candidate), 1) for i in failed.tolist()])
        scores: Array = ndtri((ranks - 0.5) / len(ranks))
        return (scores - float(scores.mean())) / float(scores.std() or 1.0)


def _select_indices(rewards: Array, limit: int) -> np.ndarray:
    """Return up to `limit` indices of `rewards`, in descending order of reward.

    If there are more, half are the best, a quarter are the latest and a quarter are evenly spaced.
    """
    order = np.argsort(-rewards, kind="stable")
    if len(rewards) <= limit:
        return order
    is_selected = np.zeros(len(rewards), dtype=bool)
    is_selected[order[: limit // 2]] = is_selected[len(rewards) - limit // 4 :] = True
    # A power-of-two stride selects mostly the same indices as results arrive, so their features stay cached.
    strided = np.arange(0, len(rewards), 1 << (len(rewards) // max(limit // 4, 1)).bit_length())
    is_selected[strided[: limit // 4]] = True
    return order[is_selected[order]]
