"""Bayesian optimization over any space, without enumerating it."""

import json
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from random import Random
from typing import NamedTuple

import numpy as np
from pydantic import Field
from scipy.special import ndtr

from nasmith.agents import Agent, Context, Proposal, Request, Result
from nasmith.agents.moves import apply_changes, draw, mutate, select_starts, trace
from nasmith.agents.plateaus import compute_distance, find_plateaus
from nasmith.agents.predictor import Point, Predictor, ScoreModel
from nasmith.agents.threads import use_single_thread
from nasmith.config import Config
from nasmith.space import Encoding

INCUMBENT_COUNT, RANDOM_POINT_COUNT, LOCAL_SEARCH_STEPS = 3, 12, 5
"""An ask evaluates the neighbors of the best results and random points, then expands the best in turn."""
DECISION_BUDGET = 1600
"""The number of decisions to evaluate in one neighborhood. It bounds an ask's time for long encodings."""
GRAPH_COST_FACTOR = 4
"""How much more of that budget a decision uses if the space also computes a graph and its cost."""
MIN_IMPROVEMENT = 0.5
"""The exploration margin, in standard deviations of score. Without it, trials stay near the best result."""
MAX_PLATEAU_RESULTS = 64
"""How many of the best results are searched for equal rewards."""


class SurrogateConfig(Config):
    random_starts: int = Field(1, ge=1, description="Results to wait for before predicting.")


class Prediction(NamedTuple):
    improvement: float
    score: float
    encoding: Encoding


class SurrogateAgent(Agent[SurrogateConfig]):
    """Predicts rewards with a Gaussian process, and proposes the highest expected improvement."""

    config_type = SurrogateConfig

    def __init__(self, config: SurrogateConfig, context: Context) -> None:
        super().__init__(config, context)
        self._predictor = Predictor(context)
        self._get_all_neighbors = lru_cache(64)(self._list_all_neighbors)

    def observe(self, result: Result) -> None:
        self._predictor.add_results([result])

    def propose(self, request: Request) -> Iterator[Proposal]:
        yield from map(Proposal, select_starts(self.space, self.context.limits, self.context.cost))
        if len(self._predictor.results) >= self.config.random_starts:
            with use_single_thread():
                model = self._predictor.fit_model(request.pending)
                predictions = self._maximize_improvement(model, request)
            for _, score, encoding in predictions:
                reward = model.interpolate_reward(score)
                yield Proposal(encoding, None if reward is None else {"predicted": reward})
        while True:
            yield Proposal(draw(self.space, request.rng))

    def _maximize_improvement(self, model: ScoreModel, request: Request) -> list[Prediction]:
        """Run a best-first local search, and return new networks in descending expected improvement."""
        rng, predictor, points = request.rng, self._predictor, [o.point for o in model.observations]
        results = [o.result for o in model.observations if not o.result.borrowed]
        search_points, warm_start_points = points[: len(results)], points[len(results) :]
        pending = [predictor.get_point(c.encoding) for c in request.pending[-INCUMBENT_COUNT:]]
        # The threshold uses predictions and not rewards, so that one noisy trial does not raise it.
        threshold = model.predict([*search_points[:16], *pending] or points[:1])[0].max() + MIN_IMPROVEMENT
        # A space with a graph already gives equivalent encodings the same key.
        best = [] if predictor.features.has_graph else results[:MAX_PLATEAU_RESULTS]
        plateaus = find_plateaus([(self.space.choices(c.encoding), r) for c, r, _ in best if r is not None])
        predictions: dict[str, Prediction] = {}

        def evaluate_points(points: Sequence[Point]) -> None:
            points = [
                point
                for point in points
                if point.candidate.key not in request.known
                and self.context.limits.get_max_limit_ratio(point.candidate.cost) <= 1
                and all(compute_distance(self.space.choices(point.candidate.encoding), p) for p in plateaus)
            ]
            mean, deviation = model.predict(points)
            z = (mean - threshold) / deviation
            improvements = deviation * (z * ndtr(z) + np.exp(-z * z / 2) / math.sqrt(2 * math.pi))
            for (candidate, _), improvement, score in zip(points, improvements, mean.tolist(), strict=True):
                if candidate.key not in predictions or improvement > predictions[candidate.key].improvement:
                    predictions[candidate.key] = Prediction(improvement, score, candidate.encoding)

        initial_points = [predictor.get_point(draw(self.space, rng)) for _ in range(RANDOM_POINT_COUNT)]
        initial_points += warm_start_points[:16]
        for incumbent in search_points[:INCUMBENT_COUNT]:
            initial_points += self._get_neighbors(incumbent.candidate.encoding, rng)
        evaluate_points(initial_points)
        visited: set[str] = set()
        for _ in range(LOCAL_SEARCH_STEPS):
            if unvisited := [key for key in predictions if key not in visited]:
                visited.add(best_key := max(unvisited, key=lambda key: predictions[key].improvement))
                evaluate_points(self._get_neighbors(predictions[best_key].encoding, rng))
        return sorted(predictions.values(), key=lambda prediction: -prediction.improvement)

    def _get_neighbors(self, encoding: Encoding, rng: Random) -> list[Point]:
        """Return the points that differ from `encoding` in one decision, up to `DECISION_BUDGET`."""
        parent = trace(self.space, encoding)
        neighbor_cost = max(len(parent), 6) * (GRAPH_COST_FACTOR if self._predictor.features.has_graph else 1)
        max_count = max(DECISION_BUDGET // neighbor_cost, 4)
        if sum(len(decision.options) - 1 for decision, _ in parent) <= max_count:
            return self._get_all_neighbors(json.dumps(encoding))
        return [self._predictor.get_point(mutate(self.space, parent, rng)) for _ in range(max_count)]

    def _list_all_neighbors(self, encoding_json: str) -> list[Point]:
        parent, rng = trace(self.space, json.loads(encoding_json)), self.context.rng(encoding_json)
        changes = ({d.name: option} for d, choice in parent for option in d.options if option != choice)
        return [self._predictor.get_point(apply_changes(self.space, parent, c, rng)) for c in changes]
