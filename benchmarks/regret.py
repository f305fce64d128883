"""Statistics, tables and a figure for regret curves."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from benchmarks.tables import CHOICES_SCENARIOS, TABLES

Curves = NDArray[np.float64]
"""Regret by seed and trial."""
Results = Mapping[str, Mapping[str, Curves]]
"""By scenario and method."""

CHECKPOINTS = (25, 50, 100, 200, 500)
BASELINES = ("tpe", "evolution")
RESAMPLE_COUNT = 2000


def compute_speedup(agent: Curves, baselines: Iterable[Curves], trial_count: int) -> float:
    """Return `trial_count` divided by the trials that `agent` needs to match the best of `baselines`.

    The target is the lowest mean regret of a baseline after `trial_count` trials. Returns 0 if it is missed.
    """
    target = min(baseline[:, trial_count - 1].mean() for baseline in baselines)
    reached = np.flatnonzero(agent.mean(axis=0) <= target + 1e-9)
    return trial_count / (int(reached[0]) + 1) if len(reached) else 0.0


def bootstrap_speedups(results: Results, agent: str, trial_count: int) -> dict[str, Curves]:
    """Return the speedup and then its bootstrap resamples over seeds, for each scenario and group."""
    speedups = {}
    for scenario, methods in results.items():
        seed_count = len(methods[agent])
        # Every scenario uses the same resamples, because a seed may give them the same first trials.
        resamples = np.random.default_rng(0).integers(seed_count, size=(RESAMPLE_COUNT, seed_count))
        values = []
        for rows in (np.arange(seed_count), *resamples):
            baselines = (methods[name][rows] for name in BASELINES)
            values.append(compute_speedup(methods[agent][rows], baselines, trial_count))
        speedups[scenario] = np.array(values)
    for label, group in ("geometric mean, tables", TABLES), ("geometric mean, choices", CHOICES_SCENARIOS):
        if all(name in speedups for name in group):
            speedups[label] = np.prod([speedups[name] for name in group], axis=0) ** (1 / len(group))
    return speedups


def format_difference(agent: Curves, peer: Curves, trial_count: int) -> str:
    """Format the regret of `agent` minus that of `peer`, paired by seed, with a 95% t interval."""
    seed_count = min(len(agent), len(peer))
    if peer.shape[1] < trial_count:
        return ""
    differences = agent[:seed_count, trial_count - 1] - peer[:seed_count, trial_count - 1]
    margin = stats.t.ppf(0.975, seed_count - 1) * stats.sem(differences)
    verdict = "ahead" if differences.mean() < -margin else "behind" if differences.mean() > margin else "tie"
    return f"{differences.mean():+.3f} ± {margin:.3f} {verdict}"


def format_report(results: Results, agents: Sequence[str], trial_count: int) -> str:
    first = next(iter(results.values()))
    peers = [name for name in first if name not in agents]
    counts = [n for n in CHECKPOINTS if n <= max(curves.shape[1] for curves in first.values())]
    rows = [
        [scenario, name, str(len(curves)), *(_format_mean(curves, n) for n in counts)]
        for scenario, methods in results.items()
        for name, curves in methods.items()
        if name in agents or scenario not in CHOICES_SCENARIOS
    ]
    parts = [
        _format_table(
            "Mean regret ± standard error", ["scenario", "method", "seeds", *map(str, counts)], rows
        )
    ]
    for agent in agents:
        rows = [
            [scenario, *(format_difference(methods[agent], methods[peer], trial_count) for peer in peers)]
            for scenario, methods in results.items()
        ]
        parts.append(
            _format_table(
                f"{agent} minus each peer at {trial_count} trials, 95% interval", ["scenario", *peers], rows
            )
        )
        if all(name in peers for name in BASELINES):
            rows = [
                [
                    label,
                    f"{values[0]:.1f}x",
                    "{:.1f} to {:.1f}".format(*np.quantile(values[1:], [0.025, 0.975])),
                ]
                for label, values in bootstrap_speedups(results, agent, trial_count).items()
            ]
            title = f"{agent}: speed-up over the better of TPE and evolution at {trial_count} trials"
            parts.append(_format_table(title, ["scenario", "speed-up", "95% interval"], rows))
    return "\n\n".join(parts)


def _format_mean(curves: Curves, trials: int) -> str:
    if curves.shape[1] < trials:
        return ""
    return f"{curves[:, trials - 1].mean():.3f} ± {stats.sem(curves[:, trials - 1]):.3f}"


def _format_table(title: str, header: list[str], rows: list[list[str]]) -> str:
    lines = ("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])
    return "\n".join([title, "", *lines])


def plot_regret(results: Results, path: Path) -> None:
    """Write one panel for each scenario to `path`. A `choices` variant is a dashed line in its table's."""
    from matplotlib.figure import Figure

    panels = [
        name
        for name in results
        if name.removesuffix("-choices") not in results or name not in CHOICES_SCENARIOS
    ]
    column_count = min(len(panels), 4)
    rows = -(-len(panels) // column_count)
    figure = Figure(figsize=(3.6 * column_count, 3.1 * rows + 0.4), layout="constrained")
    legend = {}
    for number, scenario in enumerate(panels, 1):
        axes = figure.add_subplot(rows, column_count, number, title=scenario, xlabel="trials", xscale="log")
        for index, (name, curves) in enumerate(results[scenario].items()):
            lines = [(name, curves, "-")]
            choices_curves = results.get(f"{scenario}-choices", {}).get(name, curves)
            if not np.array_equal(choices_curves, curves):
                lines.append((f"{name}, through choices", choices_curves, "--"))
            for label, values, style in lines:
                trials, mean, error = np.arange(values.shape[1]) + 1, values.mean(axis=0), stats.sem(values)
                (legend[label],) = axes.plot(trials, mean, style, color=f"C{index}")
                axes.fill_between(
                    trials, mean - error, mean + error, color=f"C{index}", alpha=0.12, linewidth=0
                )
        max_trial_count = max(curves.shape[1] for curves in results[scenario].values())
        ticks = [n for n in (5, 10, *CHECKPOINTS) if n <= max_trial_count]
        axes.set_yscale("symlog", linthresh=0.1)
        axes.set_yticks([0, 0.05, 0.1, 0.3, 1, 3], ["0", "0.05", "0.1", "0.3", "1", "3"])
        axes.set_xticks(ticks, map(str, ticks))
        axes.set(xlim=(min(5, max_trial_count / 2), max_trial_count), ylim=(0, 6))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.supylabel("mean regret, accuracy points")
    figure.legend(
        legend.values(), legend.keys(), loc="outside lower center", ncols=len(legend), frameon=False
    )
    figure.savefig(path, dpi=100)
