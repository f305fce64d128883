"""The types in which trials are read from the database."""

from datetime import datetime
from typing import Any, NamedTuple

from nasmith.schemas.results import JackknifeStatistics
from nasmith.schemas.trial import Trial


class StoredTrial(Trial):
    """A trial with the columns that the public `Trial` omits: its lease and its detailed test results."""

    lease: str | None = None
    lease_seconds: float | None = None
    hits: list[str] | None = None
    spread: JackknifeStatistics | None = None


class FinishedTrialRow(NamedTuple):
    """The columns that a sampler needs. Much cheaper than `StoredTrial`, as a restart reads every trial."""

    number: int
    state: str
    level: int
    key: str
    encoding: Any
    note: dict[str, Any] | None
    cached: bool
    params: int | None
    macs: int | None
    latency_ms: float | None
    reward: float | None
    metrics: dict[str, float]
    started_at: datetime | None
    finished_at: datetime | None


class ChartRow(NamedTuple):
    """The columns that the charts need. The last three fields are read from the trial's `note`."""

    number: int
    level: int
    key: str
    reward: float
    params: int | None
    macs: int | None
    latency_ms: float | None
    finished_at: datetime
    predicted: float | None
    epsilon: float | None
    entropy: float | None
