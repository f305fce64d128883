"""The latency of process command and of a job's first trial, and worker utilization, on a running service."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

import nasmith
from nasmith.client.user import Client
from nasmith.settings import Settings

SMALL_JOB = {"space": "nsc", "proxy": {"images": 500, "epochs": 1}, "halving": {"levels": 1}}


def time_command(settings: Settings, *arguments: object, repeats: int = 1) -> float:
    """Return the median wall time in seconds of `nasmith *arguments`, over `repeats` runs."""
    command, times = [sys.executable, "-m", "nasmith", *map(str, arguments)], []
    for _ in range(repeats):
        started = time.perf_counter()
        subprocess.run(command, env=settings.build_environment(), stdout=subprocess.DEVNULL, check=True)
        times.append(time.perf_counter() - started)
    return round(statistics.median(times), 2)


def time_first_trial(client: Client, spec: dict[str, Any]) -> float:
    """Return the seconds from submitting `spec` to its first lease, which includes loading the data."""
    started, job = time.perf_counter(), client.submit({**spec, "budget": {"trials": 1}, "final": False})
    while not (trials := list(client.list_trials(job.id))):
        time.sleep(0.02)
    seconds = time.perf_counter() - started
    assert trials[0].started_at and client.wait(job.id).state == "completed"
    return round(seconds, 2)


def measure_utilization(client: Client, spec: dict[str, Any], trial_count: int) -> dict[str, float]:
    """Return the fraction of time that workers spend in trials, until `trial_count` trials are sampled.

    Ray puts a task's name in its process's title. The CPU fraction is lower, as the service also uses CPU.
    """
    pool = client.get_status().pool
    assert pool
    actors = [
        process for process in psutil.Process().children(recursive=True) if process.name().startswith("ray::")
    ]
    workers = sorted(actors, key=lambda process: process.memory_info().rss)[-pool.workers :]
    job, in_trial = client.submit({**spec, "budget": {"trials": trial_count}, "final": False}), []

    def read_clocks() -> tuple[float, float]:
        return time.perf_counter(), statistics.fmean(sum(process.cpu_times()[:2]) for process in workers)

    while not client.get_job(job.id).done:
        time.sleep(0.5)
    start, cpu_start = read_clocks()
    while client.get_job(job.id).sampled < trial_count:
        for _ in range(20):
            time.sleep(0.05)
            in_trial += [") trial " in " ".join(process.cmdline()) for process in workers]
    end, cpu_end = read_clocks()
    durations = [trial.duration_seconds or 0 for trial in client.list_trials(client.wait(job.id).id)]
    return {
        "in_a_trial": round(statistics.fmean(in_trial), 3),
        "on_the_processor": round((cpu_end - cpu_start) / (end - start), 3),
        "trial_seconds": round(statistics.fmean(durations), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="A set of small images, such as CIFAR-10.")
    parser.add_argument("--trials", type=int, default=24)
    parser.add_argument("--images", type=int, default=5000, help="Images per trial; aim for 5 s.")
    args = parser.parse_args()
    spec = {**SMALL_JOB, "data": {"path": str(args.data.resolve())}}
    with tempfile.TemporaryDirectory() as home:
        settings = Settings(home=Path(home), url=None, database_url=None, gpus=0)
        with nasmith.connect(data_roots=[args.data], settings=settings) as client:
            job = client.wait(client.submit({**spec, "budget": {"trials": 4}, "final": {"epochs": 0.1}}).id)
            assert job.result, job.error
            commands: list[tuple[object, ...]] = [
                ("--help",),
                ("jobs",),
                ("best", job.id),
                ("watch", job.id),
                ("report", job.id, "--out", Path(home, "report.html")),
                ("export", job.id, "--out", Path(home, "model")),
            ]
            report = {
                "command_seconds": {
                    command[0]: time_command(settings, *command, repeats=7) for command in commands
                },
                "first_trial_seconds": [
                    time_first_trial(client, {**spec, "seed": seed}) for seed in range(5)
                ],
                "busy": measure_utilization(
                    client, {**spec, "proxy": {"images": args.images, "epochs": 1}}, args.trials
                ),
            }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
