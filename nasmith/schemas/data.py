"""A job's data settings, and the summary of a prepared dataset."""

from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from nasmith.config import Config, Schema

NAMED_DATASETS = ("cifar10", "cifar100", "fashion-mnist", "digits")
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$"
SPLITS = ("train", "val", "test")

TaskName = Literal["classification", "detection", "segmentation"]
InputSize = Annotated[int, Field(ge=8, le=2048)]
AnchorScale = Annotated[float, Field(ge=0.5, le=16)]
AnchorRatio = Annotated[float, Field(ge=0.02, le=50)]
AnchorRatios = Annotated[tuple[AnchorRatio, ...], Field(min_length=1, max_length=9)]
ChannelValues = tuple[float, float, float]


class DataSpec(Config):
    """The dataset of a job, and how it is read and split. A string is shorthand for `path`."""

    path: str | None = Field(None, min_length=1, max_length=4096)
    """The dataset's path, which must be under a data root."""
    name: str | None = Field(None, pattern=NAME_PATTERN)
    """The name of a public or an uploaded dataset."""
    size: InputSize | tuple[InputSize, InputSize] | None = None
    """The input size in pixels: one number for a square, or the height and width."""
    photo_size: InputSize | None = None
    """The input size in pixels that is used if the images are photographs."""
    size_factor: float = Field(1, ge=0.5, le=4)
    """The factor on the input's height and width. `space.phi` sets it."""
    task: TaskName | Literal["all"] | None = None
    """The task to use, if the dataset has labels for several."""
    ignore: tuple[int | str, ...] | None = Field(None, max_length=256)
    """The mask values or class names that are excluded from the loss and the metrics."""
    val_fraction: float = Field(0.1, gt=0, le=0.4)
    """The fraction of the images that is held out for validation if the dataset has no such split."""
    test_fraction: float = Field(0.1, gt=0, le=0.4)
    """The fraction of the images that is held out for testing if the dataset has no such split."""
    split_seed: int = Field(0, ge=0, lt=2**32)
    """The seed of the splits. It is separate from the job's seed, so that jobs are comparable."""
    exif: Literal["auto", "upright", "stored"] = "auto"
    """The orientation of an EXIF-rotated image that its boxes or mask refer to."""

    @model_validator(mode="before")
    @classmethod
    def _expand_path(cls, value: object) -> object:
        return {"path": value} if isinstance(value, str) else value

    @field_validator("ignore", mode="before")
    @classmethod
    def _wrap_scalar(cls, value: object) -> object:
        return [value] if isinstance(value, int | str) else value

    @model_validator(mode="after")
    def _check_single_source(self) -> Self:
        if (self.path is None) == (self.name is None):
            raise ValueError("give either `path` or `name`")
        return self


def scale_input_size(size: tuple[int, int], factor: float) -> tuple[int, int]:
    """Return `size` times `factor`, in multiples of 32 up to 2048. A `factor` of 1 leaves it unchanged."""
    height, width = size if factor == 1 else (min(2048, 32 * max(1, round(n * factor / 32))) for n in size)
    return height, width


class SplitSummary(Schema):
    images: int
    boxes: int = 0
    duplicates: int = 0
    """The number of images excluded as duplicates of one in an earlier split. `images` omits them."""
    per_class: list[int]
    """The number of images that contain each class. For detection, it is the number of boxes."""


class BoxFit(Config):
    """The detector settings that are derived from the training boxes. The defaults are RetinaNet's."""

    anchor_scale: AnchorScale = 4
    """The size of the smallest anchor, as a multiple of the stride."""
    anchor_ratios: AnchorRatios = (0.5, 1, 2)
    """The aspect ratios of the anchors, as width divided by height."""
    detections: int = Field(100, ge=1, le=1000)
    """The maximum number of detections for one image."""


class Problem(NamedTuple):
    """The task, class count and input size of a network. Jobs without data use the defaults, CIFAR-10's."""

    classes: int = 10
    size: tuple[int, int] = (32, 32)
    task: str = "classification"
    box_fit: BoxFit | None = None


class Input(NamedTuple):
    """The input size of a network, as (height, width), and its normalization."""

    size: tuple[int, int]
    mean: ChannelValues | None = None
    """With `std`, it normalizes pixel values from 0 to 1. None selects the training images' statistics."""
    std: ChannelValues | None = None


class DataSummary(Schema):
    """The description of a prepared dataset, for one task."""

    task: str
    format: str
    classes: list[str]
    splits: dict[str, SplitSummary]
    """The splits `train`, `val` and `test`, including those that were created from the training images."""
    repairs: list[str]
    """Each defect found in the data, with how it was handled."""
    notes: list[str] = Field([])
    """The decisions made about valid data, such as the creation of a split."""
    size: tuple[int, int]
    """The height and width of the network's input."""
    photographs: bool = False
    """Whether the images are large or vary in size, unlike those of a benchmark such as CIFAR-10."""
    white: float = 65535
    """The pixel value that maps to white in images of more than 8 bits."""
    flip: bool = True
    """It is false if a horizontal flip is known to change an image's label."""
    box_fit: BoxFit | None = None
    model_labelled_by: str | None = None
    """The teacher model that generated the labels, if they are pseudo-labels."""
    others: list["DataSummary"] = Field([])
    """The summaries of the other tasks that the same images have labels for."""
    fingerprint: str
    """A hash that changes when the data or a setting in `DataSpec` changes."""

    @property
    def tasks(self) -> dict[str, "DataSummary"]:
        return {summary.task: summary for summary in (self, *self.others)}

    @property
    def problem(self) -> Problem:
        return Problem(len(self.classes), self.size, self.task, self.box_fit)

    @property
    def held_out_split(self) -> str:
        """The split that final models are scored on. Pseudo-labels are never used as a test split."""
        return "val" if self.model_labelled_by else "test"
