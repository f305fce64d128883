"""Converts annotated boxes to normalized coordinates of the upright image, and repairs invalid ones."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from nasmith.data.boxes import Boxes
from nasmith.data.formats.annotations import AnnotatedImage, Annotations
from nasmith.data.images import ImageGeometry
from nasmith.errors import DataError

ExifMode = Literal["auto", "upright", "stored"]
Coordinates = NDArray[np.float64]
"""Boxes of shape (box_count, 2, 2), indexed by box, corner and axis (x, y)."""

MAX_BOXES = 10_000
_EDGE_TOLERANCE = 1.5
"""The number of pixels by which rounding or 1-based coordinates may put a box outside its image."""


def normalize_boxes(
    annotations: Annotations, headers: Sequence[ImageGeometry], exif: ExifMode
) -> tuple[Boxes, list[str]]:
    """Return the normalized boxes of `annotations`, and notes on their EXIF orientation.

    `headers` has an item for each of `annotations.images`, and `exif` is the setting `data.exif`.
    Repairs are added to `annotations`.
    """
    class_indices = {name: index for index, name in enumerate(annotations.classes)}
    stored_flags, notes = infer_orientations(annotations.images, headers, exif, "boxes")
    repaired_images = defaultdict[str, list[str]](list)
    rows = []
    for entry, header, is_stored in zip(annotations.images, headers, stored_flags, strict=True):
        name = entry.image.name
        if len(entry.boxes) > MAX_BOXES:
            raise DataError(f"{name} has {len(entry.boxes):,} boxes; the limit is {MAX_BOXES:,}")
        size = np.array((header.width, header.height) if is_stored else header.upright_size, float)
        original = np.array([box.xyxy for box in entry.boxes], float).reshape(-1, 2, 2)
        if annotations.is_normalized:
            original *= size
        elif _was_resized(entry, size, original):
            original *= size / entry.declared_size
            repaired_images["Scaled the boxes of {} resized after annotation"].append(name)
        ordered = np.sort(original, axis=1)
        clipped = ordered.clip(0, size)
        keep = (clipped[:, 1] - clipped[:, 0] > 1e-3).all(1)
        for template, is_affected in (
            ("Swapped inverted corners in {}", (ordered != original)[keep]),
            ("Clipped boxes to the edge of {}", abs(clipped - ordered)[keep] > _EDGE_TOLERANCE),
            ("Dropped boxes with no area inside the image from {}", ~keep),
        ):
            if is_affected.any():
                repaired_images[template].append(name)
        normalized = _apply_orientation(clipped[keep] / size, header.orientation if is_stored else 1)
        labels = np.array([class_indices[box.class_name] for box in entry.boxes], np.int64)
        is_crowd = np.array([box.is_crowd for box in entry.boxes], bool)
        rows.append((normalized, labels[keep], is_crowd[keep]))
    for template, names in repaired_images.items():
        annotations.add_repair(template, names)
    coordinates, labels, is_crowd = map(np.concatenate, zip(*rows, strict=True))
    offsets = np.cumsum([0, *(len(row[0]) for row in rows)])
    return Boxes(offsets, coordinates.reshape(-1, 4).astype(np.float32), labels, is_crowd), notes


def infer_orientations(
    entries: Sequence[AnnotatedImage], headers: Sequence[ImageGeometry], exif: ExifMode, label_noun: str
) -> tuple[list[bool], list[str]]:
    """Return whether the labels of each of `entries` ignore the EXIF orientation in `headers`, and notes.

    If `exif` is "auto", the declared size decides, and images for which it is inconclusive follow the
    majority. `label_noun` is the name of the labels in the notes.
    """
    if exif != "auto":
        return [exif == "stored"] * len(entries), []
    evidence = list(map(_uses_stored_orientation, entries, headers))
    default = evidence.count(True) > evidence.count(False)
    flags = [default if is_stored is None else is_stored for is_stored in evidence]
    counts = Counter(flag for flag, header in zip(flags, headers, strict=True) if header.orientation > 1)
    return flags, [
        f"Read the {label_noun} of {count:,} EXIF-rotated images as drawn on the "
        f"{'stored' if is_stored else 'upright'} image; `data.exif` overrides that."
        for is_stored, count in sorted(counts.items())
    ]


def _uses_stored_orientation(entry: AnnotatedImage, header: ImageGeometry) -> bool | None:
    """Return whether `entry` ignores the orientation in `header`, or None if its size is inconclusive."""
    width, height = entry.declared_size
    if header.upright_size == (header.width, header.height) or min(width, height) <= 0 or width == height:
        return None
    return (width > height) == (header.width > header.height)


def _was_resized(entry: AnnotatedImage, size: NDArray[np.float64], boxes: Coordinates) -> bool:
    """Return whether the image of `entry` was resized to `size` after annotation.

    A declared size that `boxes` exceed, or that is `size` transposed, is treated as an annotation error.
    """
    declared_size = np.array(entry.declared_size)
    is_different = declared_size.min() > 0 and sorted(declared_size) != sorted(size)
    return bool(is_different and (boxes <= declared_size + _EDGE_TOLERANCE).all())


def _apply_orientation(boxes: Coordinates, orientation: int) -> Coordinates:
    """Map normalized `boxes` from the stored image to the upright one, given its EXIF `orientation`."""
    if orientation >= 5:
        boxes = boxes[..., ::-1]
    is_flipped = (orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8))
    return np.sort(np.where(is_flipped, 1 - boxes, boxes), axis=1)
