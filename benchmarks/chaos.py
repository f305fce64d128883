"""Injects faults into a running cluster, and checks that no result is lost or counted twice. It needs root.

The cluster's workers run real searches with final training, while external trainers record the response to
each tell. Every trial that the master ever reported as ended must have the same result at the end.
"""

import argparse
import itertools
import json
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from nasmith.client.transport import ApiError
from nasmith.data.digits import write_class_directories
from nasmith.errors import NasmithError
from nasmith.schemas.job import FINISHED_STATES, Job
from nasmith.schemas.trial import PENDING_STATES, LeasedTrial, Trial
from tests.support.namespace_cluster import NamespaceCluster, enter_namespaces, wait_until

SEARCH = {
    "space": {"name": "nsc", "max_layers": 5, "width": 8, "repeats": 1},
    "proxy": {"images": 256, "epochs": 2, "val_images": 20},
    "halving": {"levels": 2, "factor": 2},
    "final": {"epochs": 2, "slice": 1},
    "budget": {"trials": 8},
}
EXTERNAL_JOB = {
    "trainer": "external",
    "space": {"name": "choices", "decisions": {name: list(range(10)) for name in "abcd"}},
    "agent": "evolution",
    "budget": {"trials": 200},
}
OUTAGE_SECONDS = 3
FAULT_CYCLE = (
    *["master", "worker", "database", "late_tell", "repeated_tell", "full_disk"] * 3,
    "controller",
    "head",
)


class Recorder:
    """Keeps submitting jobs, and records the results that the master has acknowledged."""

    def __init__(self, cluster: NamespaceCluster, dataset: str) -> None:
        self._client, self._dataset = cluster.client, dataset
        self.rewards: dict[str, float | None] = {}
        self.rejected_rewards: set[float] = set()
        self.findings: list[str] = []
        self.is_submitting, self.unfinished_jobs = True, list[Job]()
        self.trained_count = 0
        """The number of trials that the cluster's workers have ended."""
        self._reward_counter, self._ended_counts = itertools.count(1), Counter[str]()
        self._lock = threading.Lock()
        for action, interval in (
            (self._poll_jobs, 0.5),
            (self._run_external_trial, 0.2),
            (self._run_external_trial, 0.2),
        ):
            threading.Thread(target=_repeat_forever, args=[action, interval], daemon=True).start()

    def lease_trial(self, seconds: float = 10) -> LeasedTrial | None:
        job = next((job for job in self.unfinished_jobs if job.spec.external), None)
        return self._client.ask(job.id, lease_seconds=seconds) if job else None

    def tell_reward(self, trial: LeasedTrial) -> Trial | None:
        """Tell a unique reward for `trial`, retrying until the master responds. Return None on a conflict."""
        reward = float(next(self._reward_counter))

        def send_tell() -> Trial | ApiError:
            try:
                return self._client.tell(trial, reward)
            except ApiError as error:
                if error.status != 409:
                    raise
                return error

        if isinstance(response := wait_until(send_tell), ApiError):
            self.rejected_rewards.add(reward)
            return None
        if response.reward != reward and trial.id not in self.rewards:
            self.findings.append(f"{trial.id} was told {reward} but stored {response.reward}")
        self._record_reward(response)
        return response

    def _run_external_trial(self) -> None:
        if trial := self.lease_trial():
            self.tell_reward(trial)

    def _poll_jobs(self) -> None:
        jobs = list(self._client.list_jobs())
        self.unfinished_jobs = [job for job in jobs if not job.finished]
        for job in jobs:
            ended_count = sum(job.trials.values()) - job.count_trials(*PENDING_STATES)
            if not job.spec.external and ended_count != self._ended_counts[job.id]:
                for trial in self._client.list_trials(job.id):
                    if trial.state not in PENDING_STATES:
                        self._record_reward(trial)
                self.trained_count += ended_count - self._ended_counts[job.id]
                self._ended_counts[job.id] = ended_count
        for spec, external in ((EXTERNAL_JOB, True), ({**SEARCH, "data": {"name": self._dataset}}, False)):
            if self.is_submitting and not any(job.spec.external == external for job in self.unfinished_jobs):
                self._client.submit({**spec, "seed": len(jobs)})

    def _record_reward(self, trial: Trial) -> None:
        with self._lock:
            if (first := self.rewards.setdefault(trial.id, trial.reward)) != trial.reward:
                self.findings.append(f"{trial.id} changed from {first} to {trial.reward}")


def _repeat_forever(action: Callable[[], None], interval: float) -> None:
    while True:
        with suppress(NasmithError):
            action()
        time.sleep(interval)


class FaultInjector:
    def __init__(self, cluster: NamespaceCluster, recorder: Recorder, rng: Random) -> None:
        self._cluster, self._recorder, self._rng = cluster, recorder, rng
        self._disks = itertools.cycle(["postgres", "master", *cluster.workers[:1]])
        self.by_name: dict[str, Callable[[], bool]] = {
            "master": partial(self._kill_process_or_host, "master", "nasmith_master"),
            "controller": partial(self._kill_process_or_host, "controller", "nasmith_controller --"),
            "head": partial(self._kill_process_or_host, "head", "gcs_server"),
            "worker": self._kill_worker,
            "database": self._crash_database,
            "full_disk": self._fill_disk,
            "late_tell": self._tell_after_expiry,
            "repeated_tell": self._tell_twice,
        }
        """Each function injects one fault, and returns whether it found a target."""

    def _kill_worker(self) -> bool:
        return self._cluster.kill(self._rng.choice(self._cluster.workers), "trial") > 0

    def _crash_database(self) -> bool:
        self._cluster.postgres.crash()
        time.sleep(self._rng.uniform(0, OUTAGE_SECONDS))
        self._cluster.postgres.start("*")
        return True

    def _fill_disk(self) -> bool:
        with self._cluster.fill_disk(host := next(self._disks)):
            time.sleep(OUTAGE_SECONDS)
        if host == "postgres" and not self._cluster.processes(host):  # it may have exited
            self._cluster.postgres.start("*")
        return True

    def _tell_after_expiry(self) -> bool:
        trial = wait_until(lambda: self._recorder.lease_trial(0.1))
        wait_until(lambda: self._cluster.client.get_trial(trial.id).lost_leases > trial.lost_leases)
        self._recorder.tell_reward(trial)
        return True

    def _tell_twice(self) -> bool:
        trial = wait_until(self._recorder.lease_trial)
        return self._recorder.tell_reward(trial) is not None and self._recorder.tell_reward(trial) is not None

    def _kill_process_or_host(self, host: str, pattern: str) -> bool:
        """Kill either the processes on `host` whose command line contains `pattern`, or all of them."""
        return self._cluster.kill(host, self._rng.choice([pattern, ""])) > 0


def verify_results(cluster: NamespaceCluster, recorder: Recorder) -> dict[str, Any]:
    """Compare the stored jobs with the records of `recorder`, and return counts and inconsistencies."""
    findings, states, stored = recorder.findings, Counter[str](), dict[str, float | None]()
    jobs = list(cluster.client.list_jobs())
    for job in jobs:
        trials = list(cluster.client.list_trials(job.id))
        level_zero_trials = [trial for trial in trials if trial.level == 0]
        search_keys = [(trial.key, trial.level) for trial in trials if trial.role == "search"]
        checks = {
            f"is {job.state}: {job.error}": job.state == "completed",
            "has not spent its budget": job.done == len(level_zero_trials) == job.spec.budget.trials,
            "miscounts its trials": job.trials == Counter(trial.state for trial in trials),
            "has a trial twice": len(set(search_keys)) == len(search_keys),
            "misnumbers its results": {t.sequence for t in trials} == set(range(1, len(trials) + 1)),
        }
        findings += [f"job {job.id} {fault}" for fault, passed in checks.items() if not passed]
        if job.result:
            with tempfile.TemporaryDirectory() as directory:
                cluster.client.export(job.id, directory)
        stored |= {trial.id: trial.reward for trial in trials}
        states.update(trial.state for trial in trials)
    findings += [
        f"{name} lost {reward}" for name, reward in recorder.rewards.items() if stored.get(name) != reward
    ]
    findings += [
        f"the rejected reward {reward} was counted"
        for reward in recorder.rejected_rewards & set(stored.values())
    ]
    return {
        "jobs": len(jobs),
        "trials": states,
        "trained_by_workers": recorder.trained_count,
        "acknowledged": len(recorder.rewards),
        "refused_tells": len(recorder.rejected_rewards),
        "findings": findings,
    }


def run_faults(output_directory: Path, plan: list[str], rng: Random) -> dict[str, Any]:
    """Start a cluster in `output_directory`, inject the faults named in `plan`, and return the report."""
    cluster, started = NamespaceCluster(output_directory), time.monotonic()
    cluster.start("master", "head", *cluster.workers, "controller")
    write_class_directories(output_directory / "digits", 600, seed=0)
    wait_until(cluster.client.get_status)
    recorder = Recorder(cluster, cluster.client.upload_dataset(output_directory / "digits"))
    injector = FaultInjector(cluster, recorder, rng)
    wait_until(lambda: recorder.trained_count)
    for number, fault in enumerate(plan, 1):
        wait_until(injector.by_name[fault])
        print(f"{time.monotonic() - started:4.0f} s: {number} {fault}", flush=True)
        time.sleep(rng.uniform(0, 2))
    recorder.is_submitting = False
    time.sleep(2)
    with suppress(TimeoutError):
        wait_until(lambda: all(job.state in FINISHED_STATES for job in cluster.client.list_jobs()), 400)
    time.sleep(2)
    return {
        "faults": Counter(plan),
        "seconds": round(time.monotonic() - started),
        **verify_results(cluster, recorder),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, required=True, help="A new directory for the logs and the report."
    )
    parser.add_argument("--faults", type=int, default=100, help="8 injects each fault type once.")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    enter_namespaces()
    args.out.mkdir(parents=True)
    fault_types, rng = list(dict.fromkeys(FAULT_CYCLE)), Random(args.seed)
    plan = list(itertools.islice(itertools.chain(fault_types, itertools.cycle(FAULT_CYCLE)), args.faults))
    rng.shuffle(plan)
    report = run_faults(args.out, plan, rng)
    (args.out / "report.json").write_text(json.dumps(report))
    print(json.dumps(report, indent=1))
    raise SystemExit(bool(report["findings"]))


if __name__ == "__main__":
    main()
