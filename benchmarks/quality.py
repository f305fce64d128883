"""The test error of the model that a timed job delivers, beside a peer. Runs are saved, so it can resume.

For photographs, the peer is a plain fine-tune. For other images, it is a ResNet-20 of the delivered model's
latency, with its recipe and epochs. Runs without a search and with random search are for photographs, and
take a third of the time. Each seed's runs are consecutive, so that they share the machine's load.
"""

import argparse
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

import nasmith
from benchmarks.fine_tune_peer import MODEL, SIZE, run_fine_tune
from benchmarks.saved_runs import load_or_compute
from nasmith.export.latency import create_inference, measure_inferences
from nasmith.jobs.local_job import LocalJob
from nasmith.jobs.views import create_trial_space
from nasmith.schemas.job import Job
from nasmith.schemas.job_spec import JobSpec
from nasmith.schemas.trial import Trial
from nasmith.space import make_space

RUNS = ("third-of-time", "default", "half-latency", "no-search", "random-search")
RESNET_WIDTHS = range(8, 49, 4)
Run = dict[str, Any]


def run_job(spec: dict[str, Any]) -> Run:
    """Run `spec` on a temporary service, and return its delivered model with the job and its trials."""
    with nasmith.connect(data_roots=[spec["data"]]) as client:
        job = client.wait(client.submit(spec).id)
        trials = list(client.list_trials(job.id))
    assert job.result, job.error
    model = next(model for model in job.result.models if model.label == job.result.delivered)
    trial = next(trial for trial in trials if trial.id == model.trial)
    return {
        "metrics": trial.test_metrics,
        "epochs": model.epochs,
        "latency_ms": model.latency_ms,
        "seconds": job.elapsed,
        "trial": trial.model_dump(mode="json"),
        "job": job.model_dump(mode="json"),
        "trials": [trial.model_dump(mode="json", exclude={"curve"}) for trial in trials],
    }


def train_equal_resnet(spec: dict[str, Any], delivered: Run) -> Run:
    """Train the ResNet-20 whose latency is nearest to that of `delivered`, with its recipe and epochs."""
    job, trial = Job.model_validate(delivered["job"]), Trial.model_validate(delivered["trial"])
    resnets = [{"family": "resnet", "width": width, "repeats": 3} for width in RESNET_WIDTHS]
    networks = [(create_trial_space(job, trial), trial.encoding)]
    networks += [(make_space("handmade", {}, job.problem), encoding) for encoding in resnets]
    target, *latencies = measure_inferences(
        [create_inference(*network, "cpu") for network in networks], "cpu", 0.5
    )
    encoding = resnets[np.abs(np.log(np.divide(latencies, target))).argmin()]
    final = job.spec.final.model_dump() | {"epochs": delivered["epochs"], "baselines": "none", "time": None}
    return run_job({**spec, "budget": {}, "space": "handmade", "train": encoding, "final": final})


def iterate_runs(args: argparse.Namespace, seed: int) -> Iterator[tuple[str, Run]]:
    spec: dict[str, Any] = {"data": str(args.data.resolve()), "budget": {"time": args.seconds}, "seed": seed}
    local_job, variants = LocalJob(JobSpec.parse(spec)), dict[str, dict[str, Any]](default={})

    def load_or_run(name: str, run: Any, *arguments: Any) -> Run:
        result: Run = load_or_compute(args.out / f"{seed}-{name}.json", partial(run, *arguments))
        return result

    if local_job.job.data.photographs:
        peer = load_or_run("peer", run_fine_tune, local_job.dataset, args.seconds, seed)
        spec["limits"] = {"latency_ms": peer["latency_ms"]}
        short = {"budget": {"time": args.seconds / 3}}
        whole_model = {"model": MODEL, "cut": 0, "size": SIZE, "head": "own"}
        variants |= {
            "half-latency": {"limits": {"latency_ms": peer["latency_ms"] / 2}},
            "third-of-time": short,
            "no-search": {**short, "space": "backbone", "train": whole_model, "limits": {}},
            "random-search": {**short, "agent": "random"},
        }
    else:
        peer = load_or_run("peer", train_equal_resnet, spec, load_or_run("default", run_job, spec))
    yield "peer", peer
    for name in (name for name in args.runs if name in variants):
        yield name, load_or_run(name, run_job, spec | variants[name])


def summarize_runs(runs: list[Run], peers: list[Run], metric: str) -> str:
    scores, peer_scores = (100 * np.array([run["metrics"][metric] for run in each]) for each in (runs, peers))
    line = f"{metric} {scores.mean():.1f} {scores.round(1).tolist()}"
    if runs is not peers:
        line += f", error {(100 - scores.mean()) / (100 - peer_scores.mean()) - 1:+.0%}"
        if len(runs) > 1:
            low, high = stats.ttest_rel(scores, peer_scores).confidence_interval()
            line += f", lead {(scores - peer_scores).mean():+.1f} ({low:+.1f} to {high:+.1f})"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="A directory for only this dataset's runs.")
    parser.add_argument("--seconds", type=float, default=900)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, list[Run]] = {}
    for seed in args.seeds:
        for name, run in iterate_runs(args, seed):
            results.setdefault(name, []).append(run)
            print(seed, name, json.dumps(run.get("trial", {}).get("encoding")), run["metrics"], flush=True)
    for name, runs in results.items():
        means = [
            f"{key} {np.mean([run[key] for run in runs]):.3g}" for key in ("latency_ms", "epochs", "seconds")
        ]
        scores = [
            summarize_runs(runs, results["peer"], metric) for metric in runs[0]["metrics"] if metric != "loss"
        ]
        print(name, *scores, *means, sep=" | ")


if __name__ == "__main__":
    main()
