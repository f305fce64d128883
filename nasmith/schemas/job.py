"""A job's state, as the REST API returns it."""

import math
from collections.abc import Mapping
from datetime import datetime
from typing import Literal, get_args

from pydantic import Field

from nasmith.config import Schema
from nasmith.schemas.cost import LatencyModel
from nasmith.schemas.data import DataSummary, Problem
from nasmith.schemas.job_spec import JobSpec
from nasmith.schemas.results import Comparison
from nasmith.schemas.trial import Trial, TrialState

EndState = Literal["completed", "failed", "cancelled"]
JobState = Literal["preparing", "running", "measuring", "planning", "training", "timing", "paused", EndState]
WorkerStage = Literal["preparing", "measuring", "planning", "timing"]
"""The states in which a job waits for a `StageReport` from a single worker."""
Device = Literal["cpu", "cuda"]

WORKER_STAGES: tuple[WorkerStage, ...] = get_args(WorkerStage)
FINISHED_STATES: tuple[JobState, ...] = get_args(EndState)
MAX_THREADS = 16
"""The most cores that one model trains on. A batch has too little work for more."""


class Hardware(Schema):
    """The device of one worker."""

    device: Device
    name: str
    bf16: bool
    """Whether the device has native bfloat16 arithmetic."""
    measured_speed: float | None = Field(None, gt=0)
    """The measured value of `work_per_second`. Only a job with a time budget has one."""
    workers_per_node: int = Field(1, ge=1)
    """The number of workers whose cores one model can use in final training."""

    @property
    def work_per_second(self) -> float:
        """The training throughput of one worker in units of `Cost.work`, measured or else nominal."""
        return self.measured_speed or (1e12 if self.device == "cuda" else 5e10 if self.bf16 else 2e10)

    @property
    def final_speedup(self) -> float:
        """The estimated speed of one model on all of a node's workers, relative to one worker."""
        return 1.0 if self.device == "cuda" else math.pow(min(self.workers_per_node, MAX_THREADS), 0.7)


class Job(Schema):
    id: str
    name: str
    state: JobState
    spec: JobSpec
    """The job's settings. Every default is resolved once the job is past `preparing`."""
    created_at: datetime
    finished_at: datetime | None = None
    elapsed: float = 0
    """The number of seconds that count against the time budget."""
    trials: dict[TrialState, int] = Field({})
    """The number of trials in each state."""
    done: int = 0
    """The number of architectures that have a result. The trial budget limits this number."""
    sampled: int = 0
    """The sum of `done` and the number of architectures that are waiting for their first result."""
    blocked: int = 0
    """The number of queued baselines that cannot start until the winner has been trained."""
    best_reward: float | None = None
    """The highest reward among the trials at `best_level`."""
    best_level: int = 0
    """The successive halving level of `best_reward`."""
    result: Comparison | None = None
    """The result of final training."""
    paused_in: JobState | None = None
    """The state in which a paused job resumes."""
    error: str | None = None
    """The reason why the job failed."""
    status: str | None = None
    """A description of what an unfinished job is doing or waiting for."""
    data: DataSummary | None = None
    hardware: Hardware | None = None
    latency_model: LatencyModel | None = None
    data_roots: list[str] = Field([])
    """The directories that this job's workers may read."""

    @property
    def finished(self) -> bool:
        return self.state in FINISHED_STATES

    @property
    def problem(self) -> Problem | None:
        return self.data.problem if self.data else None

    @property
    def metric(self) -> str:
        return self.spec.reward.metric or "accuracy"

    @property
    def tasks(self) -> list[str]:
        """The task names, the main one first. Only a supernet job has more than one."""
        return list(self.data.tasks if self.data else ())[: None if self.spec.supernet else 1]

    @property
    def progress_fraction(self) -> float:
        """The used fraction of the trial budget or of the time budget, whichever is larger."""
        trials, time = self.spec.budget.trials, self.spec.budget.time
        return min(1, max(self.done / trials if trials else 0, self.elapsed / time if time else 0))

    @property
    def remaining_seconds(self) -> float | None:
        """The estimated time until the job finishes, or None if there is no basis for an estimate."""
        budget, final = self.spec.budget, self.spec.final
        estimates = [budget.time - self.elapsed] if budget.time else []
        if self.state == "running" and budget.trials and self.done:
            search_seconds = self.elapsed * budget.trials / self.done
            estimates.append(search_seconds - self.elapsed + (final.time or search_seconds) * final.enabled)
        return min(estimates) if estimates and min(estimates) > 0 and not self.finished else None

    def get_comparison(self, task: str | None) -> Comparison | None:
        """Return the result for `task`, or else for the main task. It is None until the job has completed."""
        return self.result and next((each for each in self.result.others if each.task == task), self.result)

    def get_score(self, metrics: Mapping[str, float]) -> float:
        """Return the job's metric from `metrics`, without the reward's cost terms."""
        return metrics[self.metric]

    def count_trials(self, *states: TrialState) -> int:
        """Return the number of trials in any of `states`."""
        return sum(self.trials.get(state, 0) for state in states)

    def describe_violations(self, trial: Trial) -> str:
        """Return a message that names each limit that the search trial `trial` exceeds, or an empty string.

        Trials in other roles were checked when final training was planned.
        """
        return self.spec.limits.describe_violations(trial.cost) if trial.role == "search" else ""
