import numpy as np
import pytest
from scipy.stats import kendalltau

from nasmith.proxy_check.ranking import compute_kendall_tau
from nasmith.utils.statistics import (
    compute_accuracy_interval,
    compute_jackknife_interval,
    compute_paired_interval,
)


def to_bit_masks(rows):
    return [int("0" + "".join("01"[int(bit)] for bit in row), 2) for row in rows]


@pytest.mark.parametrize(
    ("totals", "balanced"), [((60, 60), False), ((190, 10), True), ((12,) * 7, True), ((1, 2) * 30, True)]
)
def test_accuracy_intervals_have_95_percent_coverage(totals, balanced):
    rng, covered = np.random.default_rng(0), []
    for _ in range(600):
        difficulty = [rng.random(n) for n in totals]
        first = to_bit_masks(d < 0.85 for d in difficulty)
        second = to_bit_masks(
            np.where(rng.random(len(d)) < 0.5, d, rng.random(len(d))) < 0.8 for d in difficulty
        )
        (low, high), (paired_low, paired_high) = (
            compute_accuracy_interval(first, totals, balanced),
            compute_paired_interval(first, second, totals, balanced),
        )
        covered.append((low <= 0.85 <= high, paired_low <= 0.05 <= paired_high))
    assert all(0.92 < coverage < 0.995 for coverage in np.mean(covered, axis=0))


def test_kendall_tau_matches_scipy_with_ties_and_mask():
    x, y = np.random.default_rng(0).integers(8, size=(2, 40)).astype(float)
    assert compute_kendall_tau(x, y) == pytest.approx(kendalltau(x, y)[0])
    is_selected = np.arange(40) < 15
    assert compute_kendall_tau(x, y, is_selected[:, None] & is_selected) == pytest.approx(
        kendalltau(x[:15], y[:15])[0]
    )


def test_jackknife_interval_has_95_percent_coverage():
    samples = np.random.default_rng(0).normal(0.5, 0.2, (2000, 20))
    intervals = [compute_jackknife_interval(x.mean(), (x.sum() - x) / 19, 0) for x in samples]
    assert 0.93 < np.mean([low < 0.5 < high for low, high in intervals]) < 0.97
