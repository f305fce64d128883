"""A trial, and the requests of the ask and tell protocol."""

import re
from datetime import datetime
from typing import Any, Literal, Self, TypeVar

from pydantic import Field, StrictFloat, model_validator

from nasmith.config import Config, Schema
from nasmith.schemas.cost import Cost
from nasmith.schemas.fields import Curve, Message, NonNegativeInt64, ShortString
from nasmith.schemas.job_spec import Plugin
from nasmith.schemas.results import TestSplitResult

TrialState = Literal["queued", "running", "completed", "failed", "rejected", "cancelled"]
Role = Literal["search", "supernet", "winner", "baseline", "extra"]
FileType = Literal["checkpoint", "weights", "export", "samples"]
PENDING_STATES: tuple[TrialState, ...] = ("queued", "running")
KEPT_WEIGHTS_PER_LEVEL = 12
"""How many of each level's best search trials keep their weights, from which longer training continues."""
Round = Literal["comparison", "continuation"]
"""The parts of final training in a timed job: the winner against its baseline, and then only the leader."""


class Trial(Schema):
    id: str
    job: str
    number: int
    state: TrialState
    encoding: Any
    key: str
    """An identifier that is equal for all encodings of the same network."""
    level: int = 0
    """The successive halving level. Each level trains for longer than the previous one."""
    parent: str | None = None
    role: Role = "search"
    """The trial's purpose. `extra` is an additional baseline that is trained outside the time budget."""
    label: str | None = None
    """The name of a winner or a baseline in the job's result."""
    space: Plugin | None = None
    """The space of `encoding`, if it differs from the job's, as for a baseline."""
    task: str | None = None
    """The trial's task, in a supernet job."""
    seed: int = 0
    reward: float | None = None
    metrics: dict[str, float] = Field({})
    """The metrics on the validation split."""
    test_metrics: dict[str, float] | None = None
    """The metrics on the test split. Only a winner or a baseline has them."""
    epochs: float | None = None
    """The total epochs of a winner or a baseline, including its parent's. Until the trial ends, they are
    the planned epochs, or None if it trains until the job's deadline."""
    params: int | None = None
    macs: int | None = None
    latency_ms: float | None = None
    latency_measured: bool = False
    """Whether `latency_ms` is a measurement and not an estimate."""
    cached: bool = False
    """Whether the trial repeats an earlier one and reuses its result."""
    note: dict[str, Any] | None = None
    """Metadata that the agent recorded when it proposed the architecture."""
    curve: Curve | None = None
    """The learning curve, as pairs of epoch and training loss."""
    error: str | None = None
    lost_leases: int = 0
    """The number of leases that expired or were released with an error."""
    progress: float | None = None
    """The completed fraction of a running trial, from 0 to 1."""
    started_at: datetime | None = None
    finished_at: datetime | None = None
    sequence: int | None = None
    """The trial's position in the order in which the job's trials ended, from 1."""

    @property
    def cost(self) -> Cost:
        return Cost(self.params, self.macs, self.latency_ms)

    @property
    def round(self) -> Round | None:
        """The trial's part of final training, or None if that has only one part."""
        return (self.note or {}).get("round")

    @property
    def duration_seconds(self) -> float | None:
        """The duration of a search trial's last lease. It is None for other roles, which use many leases."""
        if self.role == "search" and self.started_at and self.finished_at:
            return (self.finished_at - self.started_at).total_seconds()
        return None


class LeasedTrial(Trial):
    lease: str
    """The token that each tell, heartbeat and release of this trial must carry."""
    lease_seconds: float
    """The lease expires unless a tell or a heartbeat arrives within this time."""


class HeartbeatResponse(Trial):
    stop: bool
    """Whether the trainer should stop, because the result is no longer needed."""


TrialT = TypeVar("TrialT", bound=Trial)


class Ask(Config):
    lease_seconds: float = Field(3600, ge=0.1, le=30 * 86400)
    """The lease expires unless a tell or a heartbeat arrives within this time."""


class Probabilities(Config):
    """Snapshots of the block probabilities during a supernet search."""

    done: list[float] = Field([], max_length=1000)
    """The completed fraction of the search at each snapshot."""
    tasks: dict[ShortString, list[list[list[float]]]] = Field({})
    """The probabilities for each task, indexed by snapshot, stage and path."""


class Heartbeat(Config):
    lease: ShortString
    progress: float | None = Field(None, ge=0, le=1)
    probabilities: Probabilities | None = None


class Release(Config):
    lease: ShortString
    error: Message | None = None
    """The reason why the trainer failed. If it is set, the release counts as a lost lease."""


class SubnetResult(Config):
    """The network selected for one task, with its scores using the supernet's weights."""

    task: ShortString
    encoding: Any
    key: ShortString
    params: NonNegativeInt64 | None
    macs: NonNegativeInt64 | None
    reward: float
    metrics: dict[ShortString, float]


class WeightsSource(Config):
    """A search trial whose weights replace the winner's, because they score higher on validation."""

    trial: ShortString
    space: Plugin
    encoding: Any
    key: ShortString
    params: NonNegativeInt64 | None
    macs: NonNegativeInt64 | None
    epochs: float = Field(ge=0)
    """The length of the trial's training, in epochs over the images of final training."""

    def apply_to(self, winner: TrialT) -> TrialT:
        """Return a copy of the final trial `winner` with this trial's network."""
        network = {name: getattr(self, name) for name in ("space", "encoding", "key", "params", "macs")}
        origin = {"parent": self.trial, "note": {**(winner.note or {}), "weights_from": self.trial}}
        return winner.model_copy(update=network | origin)


class Tell(Config):
    """A trial's result: a reward or an error. A cost alone is sufficient if it exceeds the job's limits."""

    lease: ShortString
    reward: StrictFloat | None = Field(None, ge=-1e100, le=1e100)
    """The value that the search maximizes."""
    error: Message | None = None
    metrics: dict[ShortString, float] = Field({}, max_length=100)
    params: NonNegativeInt64 | None = None
    macs: NonNegativeInt64 | None = None
    latency_ms: float | None = Field(None, ge=0)
    curve: Curve | None = None
    """The learning curve, as pairs of epoch and training loss."""
    test: TestSplitResult | None = None
    found: list[SubnetResult] = Field([], max_length=3)
    """The network that a supernet trial selected for each task."""
    weights_source: WeightsSource | None = None
    fatal: bool = False
    """Whether `error` would recur in every trial. If so, the job fails with it."""

    @model_validator(mode="after")
    def _check_reward_or_error(self) -> Self:
        if self.reward is not None and self.error is not None:
            raise ValueError("give `reward` or `error`, not both")
        return self


class Enqueue(Config):
    encoding: Any
    """An encoding, or the name of a published architecture."""


def format_trial_id(job_id: str, number: int) -> str:
    return f"{job_id}-{number}"


def split_trial_id(text: str) -> tuple[str, int | None]:
    """Return the job id and the trial number in `text`, or `(text, None)` if `text` is not a trial id."""
    match = re.fullmatch(r"([0-9a-f]+)-([0-9]{1,9})", text)
    return (match[1], int(match[2])) if match else (text, None)
