"""`Source`, the undecoded dataset that every format reader returns, and helpers for those readers."""

import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nasmith.data.arrays import Indices, Pixels
from nasmith.data.boxes import Boxes
from nasmith.data.masks import Masks
from nasmith.errors import DataError
from nasmith.schemas.data import TaskName

MAX_CLASSES = 10_000
TRAIN, VAL, TEST = range(3)

_SPLITS_BY_KEYWORD = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval"), VAL),
    **dict.fromkeys(("test", "testing"), TEST),
}


class EncodedImage(NamedTuple):
    """An image that has not been decoded yet."""

    load: Callable[[], bytes | Pixels]
    """Returns the file's bytes or an array of pixels. Thread-safe, and may raise `BrokenImageError`."""
    byte_count: int
    """The size of the data that `load` holds or returns."""
    suffix: str = ""


@dataclass(frozen=True, kw_only=True)
class Source:
    """A dataset's labeled images, indexed from 0 in an order that is the same on every machine."""

    format: str
    classes: list[str]
    labels: Indices
    """For each image, its class. With `boxes` or `masks`, they are used only to stratify the splits."""
    splits: Indices
    """For each image, TRAIN, VAL or TEST. In a dataset without splits, all images are TRAIN."""
    read: Callable[[Indices], Generator[EncodedImage, None, None]]
    """Streams the images with the given ascending indices."""
    get_name: Callable[[int], str]
    """Maps an image index to its location in the dataset, for messages."""
    has_class_indices: bool = False
    """Whether the dataset defines its class indices, so that a class without images keeps its index."""
    flip: bool = True
    repairs: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    boxes: Boxes | None = None
    masks: Masks | None = None
    image_sizes: Indices | None = None
    """Each image's upright width and height. Set together with `boxes` or `masks`."""
    teacher: str | None = None
    """The name of the model that generated the labels, if they are pseudo-labels."""
    others: tuple["Source", ...] = ()
    """The same images, with the labels of further tasks."""

    def __post_init__(self) -> None:
        if len(self.classes) > MAX_CLASSES:
            classes = f"{len(self.classes):,} classes ({format_names(self.classes)})"
            raise DataError(f"the dataset has {classes}; the limit is {MAX_CLASSES:,}")

    @property
    def task(self) -> TaskName:
        return "detection" if self.boxes else "segmentation" if self.masks else "classification"

    @property
    def by_task(self) -> dict[TaskName, "Source"]:
        return {source.task: source for source in (self, *self.others)}

    @property
    def class_boxes(self) -> Boxes | None:
        """Boxes that give the classes in each image, or None for classification."""
        return self.masks.class_boxes if self.masks else self.boxes

    def take(self, indices: Indices) -> "Source":
        """Return a source with only the images `indices`."""
        masks = self.masks
        return replace(
            self,
            labels=self.labels[indices],
            splits=self.splits[indices],
            read=lambda requested: self.read(indices[requested]),
            get_name=lambda index: self.get_name(indices[index]),
            boxes=self.boxes and self.boxes.take(indices),
            masks=masks
            and Masks(masks.class_boxes.take(indices), lambda i, size: masks.read(indices[i], size)),
            image_sizes=None if self.image_sizes is None else self.image_sizes[indices],
        )


def parse_split_name(name: str) -> int | None:
    """Return the split for a `name` such as `Valid`, `seg_test` or `train-00000-of-00003`, or None."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    splits = {_SPLITS_BY_KEYWORD[word] for word in map(str.lower, words) if word in _SPLITS_BY_KEYWORD}
    return splits.pop() if len(splits) == 1 else _SPLITS_BY_KEYWORD.get(name.lower())


def create_wrong_task_error(task: str, evidence: str) -> DataError:
    """Return the error for data that was read for classification, although `evidence` indicates `task`."""
    formats = "as COCO, Pascal VOC or YOLO" if task == "detection" else "from image and mask directories"
    reason = f"it looks like a {task} set, with {evidence}"
    return DataError(f"this is not a classification set: {reason}; those are read {formats}")


def format_names(names: Sequence[str], limit: int = 3) -> str:
    """Join the first `limit` of `names`, and append the number of omitted ones."""
    suffix = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(name[:300] for name in names[:limit]) + suffix


def pluralize_count(count: int, noun: str = "image") -> str:
    """Format `count` and `noun`, as in "1 image" or "1,200 images"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
