"""Fits a `LatencyModel` to timed networks."""

import statistics
from collections.abc import Sequence

import numpy as np
from scipy.optimize import nnls

from nasmith.schemas.cost import Cost, LatencyModel

PRIOR_STRENGTH = 0.1
"""How strongly a family's weights are regularized toward the shared ones, relative to one timing."""


def fit_latency_model(costs: Sequence[Cost]) -> LatencyModel:
    """Return the model for `costs`, which have a measured `latency_ms`, and its leave-one-out error."""
    errors = [
        abs(_compute_estimate_ratio(_fit_families([*costs[:index], *costs[index + 1 :]]), cost) - 1)
        for index, cost in enumerate(costs if len(costs) > 1 else ())
    ]
    return _fit_families(costs).model_copy(update={"error": statistics.median(errors or [0.0])})


def _compute_estimate_ratio(model: LatencyModel, cost: Cost) -> float:
    return (model.estimate_latency(cost).latency_ms or 0) / (cost.latency_ms or 1)


def _fit_families(costs: Sequence[Cost]) -> LatencyModel:
    shared_weights = _fit_weights(costs)
    family_weights = {
        family: _fit_weights([cost for cost in costs if cost.family == family], shared_weights)
        for family in sorted({cost.family for cost in costs} - {""})
    }
    return LatencyModel(weights=shared_weights, family_weights=family_weights, error=0)


def _fit_weights(costs: Sequence[Cost], prior: Sequence[float] | None = None) -> tuple[float, ...]:
    """Minimize the squared relative error with non-negative weights, so that more work never takes less time.

    `prior`, rescaled to the latencies in `costs`, decides the weights that `costs` leaves undetermined.
    """
    rows = np.array([LatencyModel.get_features(cost) for cost in costs], float)
    rows /= np.array([cost.latency_ms for cost in costs])[:, None]
    scale = rows.max(0).clip(min=1e-12)
    matrix, target = rows / scale, np.ones(len(costs))
    if prior is not None:
        scaled_prior = prior * scale * np.mean(1 / (rows @ prior))
        matrix = np.vstack([matrix, PRIOR_STRENGTH * np.eye(len(scale))])
        target = np.concatenate([target, PRIOR_STRENGTH * scaled_prior])
    return tuple(map(float, nnls(matrix, target)[0] / scale))
