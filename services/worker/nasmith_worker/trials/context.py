"""The argument and the result of a trial's handler."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict

import safetensors.torch

from nasmith.client.worker import WorkerClient
from nasmith.schemas.resolved import ResolvedJob
from nasmith.schemas.results import TestSplitResult
from nasmith.schemas.trial import LeasedTrial, SubnetResult, WeightsSource
from nasmith.training.time_slices import train_slice
from nasmith.training.trainer import Trainer
from nasmith.training.trainer_factory import TrainerFactory
from nasmith.utils.heartbeat import Progress
from nasmith.utils.tensors import serialize_tensors


class TrialResult(TypedDict, total=False):
    """The fields of a `Tell` that a worker sets. The client adds the lease and validates them."""

    reward: float
    metrics: dict[str, float]
    curve: list[tuple[float, float]] | None
    test: TestSplitResult
    found: list[SubnetResult]
    weights_source: WeightsSource | None
    error: str
    fatal: bool


class TrialContext(NamedTuple):
    client: WorkerClient
    factories: Mapping[str, TrainerFactory]
    """By task, the main one first."""
    trial: LeasedTrial
    progress: Progress

    @property
    def factory(self) -> TrainerFactory:
        """The factory of the trial's task."""
        return self.factories[self.trial.task or next(iter(self.factories))]

    @property
    def job(self) -> ResolvedJob:
        """The job's view for the trial's task, as of the time when this worker loaded the job."""
        return self.factory.job

    def run_slice(
        self, trainer: Trainer[Any], budget_seconds: float | None, estimate: Callable[[float], float]
    ) -> bool:
        """Resume `trainer` from the trial's checkpoint and train for one slice. Return whether it finished.

        An unfinished trainer's checkpoint is stored. Training is fitted to end, with its finalization,
        before the job's clock reaches `budget_seconds`. `estimate` maps a step's seconds to finalization's.
        """
        if checkpoint := self.client.get_file(self.trial, "checkpoint"):
            trainer.load_state_dict(safetensors.torch.load(checkpoint))
        deadline = math.inf
        if budget_seconds:
            deadline = time.monotonic() + budget_seconds - self.client.get_job(self.job.id).elapsed
        is_finished = train_slice(trainer, self.job.spec.final.slice, deadline, self.progress, estimate)
        if not is_finished:
            self.client.put_file(self.trial, "checkpoint", serialize_tensors(trainer.state_dict()))
        return is_finished
