"""The records that the annotation readers return, and functions that all readers of image files share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nasmith.data.arrays import Indices
from nasmith.data.files import DataFile
from nasmith.data.images import BrokenImageError, ImageGeometry, create_file_reader, read_geometry
from nasmith.data.source import Source, format_names, pluralize_count
from nasmith.errors import DataError


class Box(NamedTuple):
    class_name: str
    xyxy: tuple[float, float, float, float]
    """Left, top, right and bottom, as written in the annotation file."""
    is_crowd: bool = False


class AnnotatedImage(NamedTuple):
    image: DataFile
    boxes: list[Box]
    annotation_file: DataFile
    declared_size: tuple[float, float] = (0, 0)
    """The image's (width, height) according to `annotation_file`, or zeros if it declares none."""


@dataclass
class Annotations:
    classes: list[str] = field(default_factory=list)
    images: list[AnnotatedImage] = field(default_factory=list)
    splits: dict[DataFile, int] = field(default_factory=dict)
    """The splits that the annotations assign to images. They override the directory names."""
    is_normalized: bool = False
    """Whether box coordinates are fractions of the image size instead of pixels."""
    repairs: list[str] = field(default_factory=list)

    def add_repair(self, template: str, names: Sequence[str], noun: str = "image") -> None:
        """Record a repair of `names`, if any. Their count and `noun` replace the `{}` in `template`."""
        if names:
            summary = template.format(pluralize_count(len(names), noun))
            self.repairs.append(f"{summary}: {format_names(names)}.")

    def read_pairs(
        self, pairs: Mapping[DataFile, DataFile], read: Callable[[DataFile, DataFile], AnnotatedImage]
    ) -> None:
        """Append `read(image, annotation_file)` to `images` for each item of `pairs`.

        If `read` raises `ValueError`, the whole image is excluded, because its missing boxes would be learned
        as background. Raises `DataError` if that applies to more than a fifth of `pairs`.
        """
        errors = []
        for image, file in pairs.items():
            try:
                self.images.append(read(image, file))
            except ValueError as error:
                errors.append(f"{file.name} ({error!s:.200})")
        if 5 * len(errors) > len(pairs):
            raise DataError(
                f"too many of the {len(pairs):,} annotation files are invalid: {format_names(errors)}"
            )
        self.add_repair("Excluded {} with an invalid annotation file", errors)


def create_file_source(
    format: str, files: Sequence[DataFile], classes: list[str], labels: Indices, splits: Indices
) -> Source:
    """Return a source in `format` for the image `files`. `labels` and `splits` have an item for each file."""
    return Source(
        format=format,
        classes=classes,
        labels=labels,
        splits=splits,
        read=create_file_reader(files),
        get_name=lambda index: files[index].name,
    )


def try_read_header(image: DataFile) -> ImageGeometry | None:
    """Return the size and orientation of `image`, or None if it is invalid. Decoding reports that later."""
    try:
        return read_geometry(image)
    except BrokenImageError:
        return None
