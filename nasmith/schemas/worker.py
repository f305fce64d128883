"""The messages that only the controller and its workers exchange with the master."""

from typing import Any, Literal

from pydantic import Field, TypeAdapter

from nasmith.config import Config, Schema
from nasmith.schemas.cost import LatencyModel
from nasmith.schemas.data import DataSummary
from nasmith.schemas.fields import Message, ShortString
from nasmith.schemas.job import Device, Hardware, Job, WorkerStage
from nasmith.schemas.job_spec import Plugin


class PreparationResult(Config):
    data: DataSummary
    hardware: Hardware
    latency_model: LatencyModel | None = None
    space_settings: dict[str, Any] = Field({})
    """Changes to the space's settings, which omit networks whose weights are unavailable."""


class Finalist(Config):
    """A network that is selected for final training."""

    label: str
    role: Literal["winner", "baseline", "extra"]
    same_as: str | None = None
    """The label of a baseline that is identical to this network."""
    task: ShortString | None = None
    space: Plugin | None = None
    encoding: Any
    key: str
    params: int | None
    macs: int | None
    latency_ms: float | None = None
    """The measured latency, if the job has a latency limit."""
    parent: ShortString | None = None
    """The id of the search trial that selected a winner."""


class FinalTrainingPlan(Config):
    finalists: list[Finalist] = Field(min_length=1)
    """The networks to train, grouped by task, with each task's winner first."""
    epochs: float | None = Field(gt=0)
    """None trains the winner until the job's deadline, and then any baselines for as many epochs."""
    omits_baseline: bool = False
    """Whether the time is too short for the baseline that the job requests."""
    continues: bool = False
    """Whether the leader after `epochs` is trained further, until the job's deadline."""


class Sample(Config):
    """A preview image for the web pages, with labels or predictions drawn on it or in its caption."""

    jpeg: str = Field(pattern="^[A-Za-z0-9+/=]+$")
    """The JPEG file, encoded in base64."""
    task: ShortString
    caption: str = Field(max_length=200)
    wrong: bool = False
    """Whether the prediction differs from the label."""


SAMPLES_ADAPTER = TypeAdapter(list[Sample])


class StageReport(Config):
    """A worker's report on a job's stage. A report without a result or an error only updates the status."""

    stage: WorkerStage
    """The stage that the report refers to. The report is ignored if the job is in another state."""
    status: Message | None = None
    error: Message | None = None
    prepared: PreparationResult | None = None
    samples: list[Sample] = Field([])
    """Preview images of the prepared data."""
    planned: FinalTrainingPlan | None = None
    latencies: dict[str, float] | None = None
    """The measured latencies in milliseconds, by trial id."""


class PoolInfo(Config):
    workers: int = Field(0, ge=0, le=10**6)
    """The total number of workers."""
    gpu_workers: int = Field(0, ge=0, le=10**6)
    """The number of workers that have a GPU."""
    device: Device = "cpu"
    """The device that new jobs are assigned to."""
    nodes: int = Field(0, ge=0, le=10**6)
    dashboard: Message | None = None
    """The URL of the Ray dashboard."""
    problem: Message | None = None
    """The reason why some workers are unavailable."""

    def get_job_device(self, job: Job) -> Device:
        """Return the device that `job` runs on.

        Its trials are sized for the device that prepared it, so it keeps that one while it has workers.
        """
        if job.spec.gpu:
            return "cuda"
        hardware = job.hardware
        return hardware.device if hardware and self._count_workers(hardware.device) else self.device

    def count_job_workers(self, job: Job) -> int:
        """Return the number of workers on the device that `job` runs on."""
        return self._count_workers(self.get_job_device(job))

    def _count_workers(self, device: Device) -> int:
        return self.gpu_workers if device == "cuda" else self.workers - self.gpu_workers


class Poll(Config):
    pool: PoolInfo
    version: str | None = None
    """The `version` of the previous response. If it is current, the request waits for a change."""


class PollResponse(Schema):
    version: str
    jobs: list[Job]


class InputVersion(Schema):
    version: str
    """A hash that changes with the name, size or modification time of any file in the input."""
