"""Rank correlation between the search's calibrated reward and the reward after long training."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from nasmith.errors import TrainingError
from nasmith.proxy_check.runs import Sample
from nasmith.schemas.job_spec import JobSpec
from nasmith.schemas.results import Interval
from nasmith.search.successive_halving import Calibration

RESAMPLE_COUNT = 2000
Values = NDArray[np.float64]


class Row(BaseModel):
    encoding: Any
    params: int
    macs: int
    signal: float
    """The calibrated reward."""
    reward: float
    reference: float


class Report(BaseModel):
    """The output of `nasmith proxy check --json`."""

    tau: float
    tau_interval: Interval
    size: Literal["params", "macs"]
    """The measure of network size. It is `macs` for necks, which barely differ in parameters."""
    size_tau: float
    size_tau_interval: Interval
    lead_interval: Interval
    """The interval of `tau - size_tau`."""
    raw_tau: float
    similar_size_tau: float | None
    top_quarter_tau: float | None
    """Tau over the quarter with the highest calibrated rewards, which a search would promote."""
    baseline_reference: float | None
    """The reference reward of the space's baseline, at the cost of the best architecture."""
    above_baseline: int | None
    """The number of architectures whose reference reward exceeds the baseline's."""
    seed_noise: float
    spread: float
    """The standard deviation of the calibrated rewards."""
    cost_ratio: float
    proxy_seconds: float
    reference_seconds: float
    calibration_runs: int
    rows: list[Row]


def compute_kendall_tau(x: Values, y: Values, pair_mask: NDArray[np.bool_] | bool = True) -> float:
    """Return Kendall's tau-b of `x` and `y`, over the pairs that the square `pair_mask` selects."""
    a, b = (np.sign(v[:, None] - v) * pair_mask for v in (x, y))
    return float((a * b).sum() / max(1, np.sqrt((a * a).sum() * (b * b).sum())))


def create_report(spec: JobSpec, samples: Sequence[Sample], baseline_reward: float | None = None) -> Report:
    """Compare the calibrated rewards of `samples` with their reference rewards, with bootstrap intervals.

    A sample's calibration uses no reference run, and excludes the sample's own promoted run.
    """
    if len(samples) < 2:
        raise TrainingError(f"a proxy check needs at least 2 trained architectures, but has {len(samples)}")
    results = [sample.proxy.to_proxy_result(spec, sample.candidate) for sample in samples]
    promoted = {i: sample.promoted.reward for i, sample in enumerate(samples) if sample.promoted}

    def create_scorer(excluded_index: int) -> Any:
        indices = [i for i in promoted if i != excluded_index]
        calibration = Calibration(spec, [results[i] for i in indices], [promoted[i] for i in indices])
        return calibration if spec.halving.levels > 1 else lambda result: result.reward

    scorers = list(map(create_scorer, range(len(samples))))
    scores = np.array([[scorer(result) for result in results] for scorer in scorers])
    # Each fit has a different offset, through which the excluded run would leak into its own score.
    calibrated = scores.diagonal() + (scores.mean(1).mean() - scores.mean(1))
    reference = np.array([sample.reference.reward for sample in samples])
    size_name: Literal["params", "macs"] = "macs" if spec.proxy.backbone else "params"
    size = np.log([getattr(sample.candidate.cost, size_name) or 1 for sample in samples])
    resamples = np.random.default_rng(0).integers(len(samples), size=(RESAMPLE_COUNT, len(samples)))
    taus = np.array([compute_kendall_tau(calibrated[i], reference[i]) for i in resamples])
    size_taus = np.array([compute_kendall_tau(size[i], reference[i]) for i in resamples])
    is_similar = np.abs(size[:, None] - size) <= np.log(2)
    has_similar_pair = is_similar.sum() > len(samples)
    seed_differences = [
        scores[i, i] - scorers[i](sample.reseeded.to_proxy_result(spec, sample.candidate))
        for i, sample in enumerate(samples)
        if sample.reseeded
    ]
    top = np.argsort(-calibrated)[: len(samples) // 4]
    seconds = np.mean([(sample.proxy.seconds, sample.reference.seconds) for sample in samples], axis=0)
    return Report(
        tau=compute_kendall_tau(calibrated, reference),
        tau_interval=_compute_percentile_interval(taus),
        size=size_name,
        size_tau=compute_kendall_tau(size, reference),
        size_tau_interval=_compute_percentile_interval(size_taus),
        lead_interval=_compute_percentile_interval(taus - size_taus),
        raw_tau=compute_kendall_tau(np.array([result.reward for result in results]), reference),
        similar_size_tau=compute_kendall_tau(calibrated, reference, is_similar) if has_similar_pair else None,
        top_quarter_tau=compute_kendall_tau(calibrated[top], reference[top]) if len(top) > 1 else None,
        baseline_reference=baseline_reward,
        above_baseline=None if baseline_reward is None else int((reference > baseline_reward).sum()),
        seed_noise=float(np.sqrt(np.mean(np.square(seed_differences)) / 2)),
        spread=float(calibrated.std(ddof=1)),
        cost_ratio=seconds[0] / seconds[1],
        proxy_seconds=seconds[0],
        reference_seconds=seconds[1],
        calibration_runs=len(promoted),
        rows=list(map(_create_row, samples, calibrated)),
    )


def _create_row(sample: Sample, calibrated_reward: float) -> Row:
    encoding, cost = sample.candidate.encoding, sample.candidate.cost
    rewards = {"reward": sample.proxy.reward, "reference": sample.reference.reward}
    return Row(encoding=encoding, params=cost.params, macs=cost.macs, signal=calibrated_reward, **rewards)


def _compute_percentile_interval(values: Values) -> Interval:
    return tuple(np.quantile(values, [0.025, 0.975]))


def save_scatter_plot(result: Report, path: Path) -> None:
    """Write scatter plots of the reference reward against the calibrated reward and the size to `path`."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

    figure = Figure(figsize=(9, 4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    reference = [row.reference for row in result.rows]
    left.scatter([row.signal for row in result.rows], reference)
    left.set(xlabel="calibrated reward", ylabel="reward after long training", title=f"tau {result.tau:.2f}")
    right.scatter([getattr(row, result.size) for row in result.rows], reference, color="gray")
    label = "parameters" if result.size == "params" else "multiply-adds"
    right.set(xlabel=label, xscale="log", title=f"tau {result.size_tau:.2f}")
    low, high = right.get_xlim()
    log_locator = LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,))
    right.xaxis.set_major_locator(log_locator if high > 4 * low else MaxNLocator(5))
    right.xaxis.set(major_formatter=EngFormatter(sep=""), minor_formatter=NullFormatter())
    figure.savefig(path, dpi=110)
