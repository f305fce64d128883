"""Prometheus metrics of the service."""

from collections.abc import Iterator
from typing import get_args

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.registry import Collector

from nasmith.schemas.job import JobState
from nasmith_master.jobs.manager import Master
from nasmith_master.routes.dependencies import MasterDep

router = APIRouter(tags=["service"])


class _MasterCollector(Collector):
    """Collects the gauges of `master`. Only unfinished jobs have per-job series, to bound the cardinality."""

    def __init__(self, master: Master) -> None:
        self._master = master

    def collect(self) -> Iterator[Metric]:
        yield from ProcessCollector(registry=None).collect()
        pool, job_counts = self._master.pool, self._master.store.count_jobs_by_state()
        yield Gauge("nasmith_workers", "Workers of the connected controller.", pool.workers if pool else 0)
        jobs = Gauge("nasmith_jobs", "Jobs by state.", labels=["state"])
        for state in get_args(JobState):
            jobs.add_metric([state], job_counts.get(state, 0))
        # Prometheus reserves the label `job`.
        trials = Gauge("nasmith_trials", "An unfinished job's trials by state.", labels=["job_id", "state"])
        best_reward = Gauge("nasmith_best_reward", "An unfinished job's best reward.", labels=["job_id"])
        for job in self._master.list_unfinished_jobs():
            for state, trial_count in job.trials.items():
                trials.add_metric([job.id, state], trial_count)
            if job.best_reward is not None:
                best_reward.add_metric([job.id], job.best_reward)
        yield from (jobs, trials, best_reward)


@router.get("/metrics", response_class=Response)
def get_metrics(master: MasterDep) -> Response:
    """Return the service's metrics in the Prometheus text format."""
    return Response(generate_latest(_MasterCollector(master)), media_type=CONTENT_TYPE_LATEST)
