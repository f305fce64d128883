"""Trials per hour through the whole service, against Ray Tune with an ordinary PyTorch loop.

Both train the same random networks, built by the same code, on the same images for the same epochs on the
same cores. The service is timed from submission to completion, including decoding. Ray Tune is timed from
the start of its first trial to the end of its last, on images that are already decoded.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

import nasmith
from benchmarks import tune_peer
from nasmith.schemas.job import Job
from nasmith.schemas.trial import Trial
from nasmith.search.loop import Search
from nasmith.settings import Settings
from nasmith.space import make_space


def run_service(job: dict[str, Any], settings: Settings) -> tuple[Job, list[Trial], float]:
    """Run `job` on a temporary service, and return the finished job, its trials and the wall time."""
    with nasmith.connect(data_roots=[job["data"]["path"]], settings=settings) as client:
        while not client.get_status().pool:
            time.sleep(0.2)
        started = time.perf_counter()
        finished_job = client.wait(client.submit(job).id)
        seconds = time.perf_counter() - started
        trials = list(client.list_trials(finished_job.id))
    if finished_job.error or (errors := [trial.error for trial in trials if trial.error]):
        sys.exit(f"the service's run errors: {finished_job.error or errors[0]}")
    return finished_job, trials, seconds


def measure_throughput(
    data: Path, seed: int, trial_count: int, image_count: int, epochs: int, core_count: int
) -> dict[str, Any]:
    search = Search(make_space("nsc"), "random", seed=seed)
    job = {
        "data": {"path": str(data.resolve())},
        "space": {"name": "nsc", "width": 32, "repeats": 2},
        "agent": "random",
        "queue": [candidate.encoding for _ in range(trial_count) if (candidate := search.ask())],
        "budget": {"trials": trial_count},
        "proxy": {
            "images": image_count,
            "epochs": epochs,
            "val_images": 1000,
            "optimizer": "adamw",
            "lr": 0.01,
        },
        "halving": {"levels": 1},
        "final": False,
        "seed": seed,
    }
    with tempfile.TemporaryDirectory() as home:
        settings = Settings(home=Path(home), url=None, database_url=None, cpus=core_count, gpus=0)
        finished_job, trials, seconds = run_service(job, settings)
        reports = tune_peer.run_tune(finished_job, settings)
    service_accuracies = [trial.metrics["accuracy"] for trial in trials]
    by_encoding = {str(report["encoding"]): report["accuracy"] for report in reports}
    tune_accuracies = [by_encoding[str(trial.encoding)] for trial in trials]
    tune_seconds, differences = (
        max(report["seconds"] for report in reports),
        np.subtract(service_accuracies, tune_accuracies),
    )
    margin = stats.t.ppf(0.975, trial_count - 1) * stats.sem(differences)

    def summarize_run(seconds: float, accuracies: list[float]) -> dict[str, float]:
        return {
            "seconds": seconds,
            "trials_per_hour": 3600 * trial_count / seconds,
            "accuracy": float(np.mean(accuracies)),
        }

    return {
        "ratio": tune_seconds / seconds,
        "nasmith": summarize_run(seconds, service_accuracies),
        "ray_tune": summarize_run(tune_seconds, tune_accuracies),
        "accuracy_difference": float(differences.mean()),
        "accuracy_difference_95": [float(differences.mean() + sign * margin) for sign in (-1, 1)],
        "trials": trial_count,
        "images": finished_job.spec.proxy.images,
        "epochs": epochs,
        "cores": core_count,
        "hardware": finished_job.hardware and finished_job.hardware.model_dump(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=24)
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--cores", type=int, default=min(4, os.cpu_count() or 1))
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    result = measure_throughput(args.data, args.seed, args.trials, args.images, args.epochs, args.cores)
    print(json.dumps(result, indent=None if args.json else 2))


if __name__ == "__main__":
    main()
