"""The test scores of trained models, and their comparison."""

from typing import Annotated, Literal

from pydantic import Field

from nasmith.config import Config, Schema

Interval = tuple[float, float]
Verdict = Literal["better", "tie", "worse", "inconclusive"]


class Exit(Config):
    """The cost and scores of an anytime network that exits after `stacks` of its neck's stacks."""

    stacks: int
    params: int | None
    macs: int | None
    test_metrics: dict[str, float]


class ModelResult(Schema):
    """One fully trained network in a job's result."""

    label: str
    trial: str
    params: int | None
    macs: int | None
    latency_ms: float | None
    epochs: float
    score: float
    """The job's metric on the test split."""
    interval: Interval
    """The 95% confidence interval of `score`, over the test images."""
    per_class: list[float | None]
    """The recall, AP or IoU of each class, in the order of the dataset's classes."""
    lead: float | None = None
    """The winner's score minus this model's, after `compared_at_epochs` epochs. Only a baseline has it."""
    lead_interval: Interval | None = None
    """The 95% confidence interval of `lead`, from differences paired by image."""
    over_limits: str | None = None
    """A message that names each of the job's limits that the model exceeds."""
    exits: list[Exit] = Field([])


class Comparison(Schema):
    """The winner of a job compared with its baselines."""

    metric: str
    verdict: Verdict | None
    """How the winner compares with the best baseline of equal training and comparable cost."""
    reason: str | None = None
    """The reason why the verdict is `inconclusive`."""
    compared_at_epochs: float | None = None
    """The epochs after which the winner and the baseline of the verdict were compared."""
    delivered: str = "winner"
    """The label of the model that is exported by default."""
    duplicates_excluded: int = 0
    """The number of held-out images that were not scored because they duplicate other images."""
    summary: str
    models: list[ModelResult]
    """The trained models, with the winner first."""
    task: str | None = None
    others: list["Comparison"] = Field([])
    """The comparisons for the other tasks of a supernet job."""


class JackknifeStatistics(Config):
    """The data for confidence intervals of a metric that is not a mean over images, such as AP."""

    per_class: list[float | None]
    jackknife: list[float] = Field(max_length=1000)
    """The metric with each group of test images left out in turn."""
    exits: list[Exit] = Field([])


class TestSplitResult(Config):
    """The scores of a fully trained network on the test split."""

    metrics: dict[str, float]
    epochs: float
    hits: list[Annotated[str, Field(pattern="^[0-9a-f]+$")]] = Field([])
    """For each class, a hexadecimal bit mask of the images that were classified correctly."""
    spread: JackknifeStatistics | None = None
