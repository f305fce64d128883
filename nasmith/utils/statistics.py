"""Confidence intervals for scores and for paired differences between scores."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

Z_95 = 1.96
JACKKNIFE_GROUP_COUNT = 20
CorrectMasks = Sequence[int]
"""For each class, a bit mask of the test images that a network classified correctly."""


def compute_accuracy_interval(
    correct: CorrectMasks, totals: Sequence[int], balanced: bool
) -> tuple[float, float]:
    """Return the Agresti-Coull 95% interval of the accuracy, or of the mean recall if `balanced`.

    `totals` is the number of test images in each class.
    """
    counts = [(mask.bit_count(), 0, n) for mask, n in zip(correct, totals, strict=True)]
    low, high = _compute_mean_interval(counts, (Z_95**2 / 2, 0, Z_95**2), balanced)
    return max(0.0, low), min(1.0, high)


def compute_paired_interval(
    first: CorrectMasks, second: CorrectMasks, totals: Sequence[int], balanced: bool
) -> tuple[float, float]:
    """Return the Agresti-Min 95% interval of the accuracy of `first` minus that of `second`."""
    classes = zip(first, second, totals, strict=True)
    counts = [((a & ~b).bit_count(), (b & ~a).bit_count(), n) for a, b, n in classes]
    low, high = _compute_mean_interval(counts, (0.5, 0.5, 2), balanced)
    return max(-1.0, low), min(1.0, high)


def _compute_mean_interval(
    counts: list[tuple[int, int, int]], pseudocounts: tuple[float, ...], balanced: bool
) -> tuple[float, float]:
    """Return the 95% interval of the mean score, stratified by class if `balanced`.

    `counts` holds, for each class, the numbers of images that score +1, that score -1, and in total.
    `pseudocounts`, which preserve the coverage near the extremes, are divided among the strata.
    """
    strata = np.array([row for row in counts if row[2]] if balanced else [np.sum(counts, axis=0)])
    positive, negative, n = (strata + np.array(pseudocounts) / len(strata)).T
    means, squares = (positive - negative) / n, (positive + negative) / n
    center = float(means.mean())
    # A class with one image has no sample variance, so its squared deviation from the overall mean is used.
    singleton_variances = squares - 2 * means * center + center**2
    variances = np.where(strata[:, 2] > 1, (squares - means**2) / (n - 1), singleton_variances)
    margin = Z_95 * math.sqrt(variances.sum()) / len(strata)
    return center - margin, center + margin


def compute_jackknife_interval(value: float, estimates: Sequence[float], floor: float) -> tuple[float, float]:
    """Return the 95% interval of the statistic `value`, clipped to the range from `floor` to 1.

    `estimates` are the statistic's values with each group of images excluded in turn.
    """
    if (group_count := len(estimates)) < 2:
        return floor, 1.0
    margin = float(stdtrit(group_count - 1, 0.975) * math.sqrt((group_count - 1) * np.var(estimates)))
    return max(floor, value - margin), min(1.0, value + margin)
