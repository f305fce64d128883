"""A default search against Ray Tune with Optuna's TPE and ASHA: test accuracy by search time.

Both methods get the same space, starting designs, limit, dataset and cores. At each point in time, a method's
incumbent is the best of the architectures that it has trained for longest. Every incumbent is then retrained
from scratch with the same recipe. Each search and each training run is saved, so the benchmark can resume.
"""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy import stats

from benchmarks import tune_peer
from benchmarks.saved_runs import load_or_compute
from benchmarks.throughput import run_service
from nasmith.jobs.local_job import LocalJob
from nasmith.schemas.job import Job
from nasmith.settings import Settings
from nasmith.space import Encoding, create_job_space

NASMITH, RAY_TUNE, FIRST_TRIAL = "nasmith", "Ray Tune", "nasmith's first trial"
TIME_FRACTIONS = (1 / 30, 1 / 10, 1 / 5, 1 / 3, 2 / 3, 1)
"""The evaluation times, as fractions of Ray Tune's search time. nasmith's search stops at a third."""

Curves = dict[str, NDArray[np.float64]]
"""For each method, indexed by seed and time: the incumbent's test accuracy, and its discovery time."""


def run_nasmith_search(spec: dict[str, Any], settings: Settings) -> dict[str, Any]:
    job, trials, _ = run_service(spec, settings)
    reports = [
        {
            "encoding": trial.encoding,
            "steps": trial.level,
            "accuracy": trial.reward,
            "seconds": (trial.finished_at - job.created_at).total_seconds(),
        }
        for trial in trials
        if trial.state == "completed" and trial.finished_at
    ]
    return {"job": job.model_dump(mode="json"), "reports": reports}


def get_incumbent(reports: list[dict[str, Any]], seconds: float) -> dict[str, Any]:
    """Return the incumbent among `reports` at `seconds`, or the first result if that is later."""
    seconds = max(seconds, min(report["seconds"] for report in reports))
    candidates = (report for report in reports if report["seconds"] <= seconds)
    return max(candidates, key=lambda report: (report["steps"], report["accuracy"]))


def retrain_and_test(job: Job, encoding: Encoding, epochs: float) -> float:
    torch.set_num_threads(1)
    factory = LocalJob(job.spec).create_trainer_factory()
    recipe = factory.job.spec.final.model_copy(update={"epochs": epochs})
    trainer = factory.create_trainer(factory.space, encoding, recipe, job.spec.seed + 1000)
    trainer.run()
    return factory.evaluate_test(trainer, factory.space, encoding).metrics["accuracy"]


def run_seed(args: argparse.Namespace, seed: int, settings: Settings) -> dict[str, list[list[float]]]:
    spec = {
        "data": {"path": str(args.data.resolve())},
        "space": "stages",
        "limits": {"params": args.max_params},
        "budget": {"time": args.seconds / 3},
        "final": False,
        "seed": seed,
    }
    search = load_or_compute(args.out / f"{seed}-ours.json", partial(run_nasmith_search, spec, settings))
    job = Job.model_validate(search["job"])
    tune_reports = load_or_compute(
        args.out / f"{seed}-peer.json", partial(tune_peer.run_tune, job, settings, args.seconds)
    )
    space = create_job_space(job.spec, job.problem)
    incumbents = {
        NASMITH: [get_incumbent(search["reports"], fraction * args.seconds) for fraction in TIME_FRACTIONS],
        RAY_TUNE: [get_incumbent(tune_reports, fraction * args.seconds) for fraction in TIME_FRACTIONS],
        FIRST_TRIAL: [{"encoding": space.starts()[0], "seconds": 0}] * len(TIME_FRACTIONS),
    }
    distinct = {
        space.key(entry["encoding"]): entry["encoding"]
        for entries in incumbents.values()
        for entry in entries
    }
    with ProcessPoolExecutor(settings.cpus, multiprocessing.get_context("spawn")) as pool:
        futures = {
            key: pool.submit(
                load_or_compute,
                args.out / f"{seed}-{key}.json",
                partial(retrain_and_test, job, encoding, args.epochs),
            )
            for key, encoding in distinct.items()
        }
    print(
        f"seed {seed}: {job.done} architectures against {len({r['started'] for r in tune_reports})}",
        flush=True,
    )
    return {
        name: [[futures[space.key(entry["encoding"])].result(), entry["seconds"]] for entry in entries]
        for name, entries in incumbents.items()
    }


def print_summary(measured: Curves, minutes: NDArray[np.float64]) -> None:
    curves = {name: curve[..., 0] for name, curve in measured.items()}
    print("minutes", *(f"{value:.3g}" for value in minutes), sep=" | ")
    for name, curve in curves.items():
        print(name, *(f"{value:.1%}" for value in curve.mean(0)), sep=" | ")
    target_accuracy = curves[RAY_TUNE].mean(0)[-1]
    for name in (RAY_TUNE, NASMITH):
        # The mean accuracy at a point is reached once every seed has found its incumbent for that point.
        reached = measured[name][:, curves[name].mean(0) >= target_accuracy, 1].max(0) / 60
        print(
            f"{name} first reaches {target_accuracy:.1%}:",
            f"by {reached[0]:.1f} minutes" if len(reached) else "never",
        )
    for name in (RAY_TUNE, FIRST_TRIAL) if len(curves[NASMITH]) > 1 else ():
        scores, baseline_scores = 100 * curves[NASMITH][:, -1], 100 * curves[name][:, -1]
        low, high = stats.ttest_rel(scores, baseline_scores).confidence_interval()
        difference = (scores - baseline_scores).mean()
        print(f"final difference from {name}: {difference:+.1f} points ({low:+.1f} to {high:+.1f})")


def plot_curves(curves: Curves, minutes: NDArray[np.float64], path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.add_subplot(
        xlabel="minutes of search", ylabel="test accuracy of the incumbent, %", xscale="log"
    )
    for index, name in enumerate((NASMITH, RAY_TUNE)):
        point_count = TIME_FRACTIONS.index(1 / 3) + 1 if name == NASMITH else None
        x, y = minutes[:point_count], 100 * curves[name][:, :point_count, 0]
        axes.plot(x, y.mean(0), "o-", color=f"C{index}", label=f"{name}, mean and seeds")
        axes.plot(x, y.T, color=f"C{index}", alpha=0.25, linewidth=1)
    axes.axhline(100 * curves[FIRST_TRIAL][..., 0].mean(), color="gray", linestyle=":", label=FIRST_TRIAL)
    axes.set_xticks(minutes, [f"{value:.3g}" for value in minutes])
    axes.minorticks_off()
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="A directory for only these settings' runs.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--seconds", type=float, default=1800, help="The duration of Ray Tune's search.")
    parser.add_argument("--max-params", default="300k")
    parser.add_argument("--epochs", type=float, default=6, help="The epochs of each retraining.")
    parser.add_argument("--cores", type=int, default=min(4, os.cpu_count() or 1))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    seeds = []
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as home:
            settings = Settings(home=Path(home), url=None, database_url=None, cpus=args.cores, gpus=0)
            seeds.append(load_or_compute(args.out / f"{seed}.json", partial(run_seed, args, seed, settings)))
    curves = {name: np.array([seed[name] for seed in seeds]) for name in seeds[0]}
    minutes = np.array(TIME_FRACTIONS) * args.seconds / 60
    print_summary(curves, minutes)
    plot_curves(curves, minutes, args.out / "curves.png")


if __name__ == "__main__":
    main()
