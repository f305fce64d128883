"""Converts a trial's validation metrics to the reward that agents maximize."""

import math
from collections.abc import Mapping
from typing import Any

from nasmith.schemas.job_spec import Reward
from nasmith.space import Encoding, Space

ACCURACY_PER_LOSS = -0.35


def smooth_reward(config: Reward, reward: float, metrics: Mapping[str, float]) -> float:
    """Return `reward` with half of an accuracy replaced by its prediction from the loss, up to a constant.

    The leaders of a search differ by less than the sampling error of an accuracy. The loss has less.
    """
    metric = config.metric or "accuracy"
    if not metric.endswith("accuracy") or not metrics.keys() >= {metric, "loss"}:
        return reward
    return reward + config.scale * (ACCURACY_PER_LOSS * metrics["loss"] - metrics[metric]) / 2


def compute_reward(
    reward: Reward, metrics: Mapping[str, float], macs: int, space: Space[Any], encoding: Encoding
) -> float:
    """Return the scaled metric that `reward` selects from `metrics`, minus the cost penalties."""
    value = reward.scale * metrics[reward.metric or "accuracy"]
    if reward.macs_weight:
        value -= reward.macs_weight * math.log2(macs / 1e9)
    if reward.density_weight:
        value -= reward.density_weight * math.log2(space.density(encoding))
    return value
