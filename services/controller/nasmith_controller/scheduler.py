"""Assigns idle workers to jobs, and computes how many workers the jobs could use."""

import math
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from nasmith.jobs.strategies import get_strategy
from nasmith.schemas.job import MAX_THREADS, Device, Job
from nasmith.schemas.worker import PollResponse, PoolInfo

MAX_JOB_DEMAND = 128
"""The most workers that one job requests from the autoscaler. It uses more if they exist."""
RETRY_SECONDS = 1.0


class FairShareScheduler:
    """Divides the workers equally among the jobs. Thread-safe."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._jobs: list[Job] = []
        self.version: str | None = None
        """The master's state version in the last poll response."""
        self._worker_counts: Counter[str] = Counter()
        self._claim_times: dict[str, float] = {}
        self._exhaustion_times: dict[str, float] = {}
        """When each job last answered an ask with no trial. Idle workers skip it for `RETRY_SECONDS`."""

    def update_jobs(self, response: PollResponse) -> None:
        with self._condition:
            if response.version != self.version:
                self._exhaustion_times.clear()
            self._jobs, self.version = response.jobs, response.version
            self._claim_times = {job.id: self._claim_times.get(job.id, 0) for job in response.jobs}
            self._condition.notify_all()

    def wait_for_change(self, version: str | None) -> None:
        """Block until the master's version differs from `version`, or for `RETRY_SECONDS`."""
        with self._condition:
            self._condition.wait_for(lambda: self.version != version, RETRY_SECONDS)

    def get_worker_demand(self, pool: PoolInfo) -> Counter[Device]:
        demand = Counter[Device]()
        for job in self._jobs:
            demand[pool.get_job_device(job)] += get_strategy(job.spec).get_worker_demand(job, MAX_JOB_DEMAND)
        return demand

    @contextmanager
    def claim_job(self, device: Device, pool: PoolInfo, excluded_ids: set[str]) -> Iterator[Job | None]:
        """Assign a `device` worker to a job that is not in `excluded_ids`, and yield that job or None.

        The job with the fewest workers is selected, and among those the least recently claimed.
        """
        with self._condition:
            jobs = (j for j in self._jobs if j.id not in excluded_ids and pool.get_job_device(j) == device)
            job = min(filter(self._can_use_worker, jobs), key=self._get_rank, default=None)
            if job:
                self._worker_counts[job.id] += 1
                self._claim_times[job.id] = time.monotonic()
        try:
            yield job
        finally:
            with self._condition:
                self._worker_counts -= Counter([job.id] if job else [])

    def get_node_share(self, job: Job, pool: PoolInfo, node_worker_count: int) -> int:
        """Return the number of a node's workers whose cores the next trial of `job` uses.

        The models in final training divide their job's share of the node. A job with only a trial budget
        uses one worker for each, because rounding depends on the thread count.
        """
        budget = job.spec.budget
        if (
            job.state != "training"
            or pool.get_job_device(job) != "cpu"
            or (budget.trials and not budget.time)
        ):
            return 1
        job_count = sum(pool.get_job_device(other) == "cpu" for other in self._jobs)
        model_count = get_strategy(job.spec).get_worker_limit(job) or 1
        return max(1, min(MAX_THREADS, node_worker_count // (max(1, job_count) * model_count)))

    def mark_exhausted(self, job: Job, version: str | None) -> None:
        """Record that an ask of `job` returned no trial, unless `version`, read before it, is outdated."""
        with self._condition:
            if version == self.version:
                self._exhaustion_times[job.id] = time.monotonic()

    def _get_rank(self, job: Job) -> tuple[int, float]:
        return self._worker_counts[job.id], self._claim_times[job.id]

    def _can_use_worker(self, job: Job) -> bool:
        limit = get_strategy(job.spec).get_worker_limit(job)
        is_retry_due = time.monotonic() - self._exhaustion_times.get(job.id, -math.inf) >= RETRY_SECONDS
        return is_retry_due and (limit is None or self._worker_counts[job.id] < limit)
