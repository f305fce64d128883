"""Selects a bounded, class-balanced sample of labeled regions from a training split."""

from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from nasmith.data.arrays import Floats, Indices, Pixels
from nasmith.data.boxes import Boxes
from nasmith.data.dataset import Split
from nasmith.data.masks import IGNORE_INDEX

MIN_CLASS_SAMPLES = 4

_MAX_CLASS_SAMPLES = 200
_MAX_CROP_PIXELS = 2_500_000
_OBJECT_SCALE, _OBJECT_SIZE = 1.25, 32
_CONTEXT_SCALE, _CONTEXT_SIZE = 3, 16
_MASK_SIZE = 128
_MAX_MASKS = 1000
_MAX_MASK_REGIONS = 4000
_MAX_REGIONS_PER_CLASS = 3
_MIN_CLASS_PIXELS = 8


class Samples(NamedTuple):
    """One row per image, box or connected mask region."""

    labels: Indices
    image_indices: Indices
    crops: Pixels
    contexts: Pixels | None = None
    """Low-resolution crops that include each object's surroundings."""
    positions: Floats | None = None
    """Horizontal offsets of each object, which a flip negates."""


def find_regions(train: Split, task: str) -> Boxes | None:
    """Return the labeled regions of `train` for `task`, or None if its labels apply to whole images."""
    if task == "segmentation" and train.masks is not None:
        return _find_mask_regions(train.masks)
    return train.boxes if task == "detection" else None


def extract_samples(
    train: Split, regions: Boxes | None, max_count: int, labels: Indices | None = None
) -> Samples | None:
    """Return at most `max_count` samples of `regions`, or of whole images if `regions` is None.

    `labels` restricts the classes. Returns None if no class has `MIN_CLASS_SAMPLES` samples.
    """
    all_labels = regions.labels if regions else train.labels
    eligible = ~regions.crowd if regions else np.ones(len(train), bool)
    rows = np.flatnonzero(eligible if labels is None else eligible & np.isin(all_labels, labels))
    rows = rows[_select_balanced(all_labels[rows], max_count)]
    if not len(rows):
        return None
    if not regions:
        max_size = min((_MAX_CROP_PIXELS / len(rows)) ** 0.5, 1.5 * max(train.images.shape[1:3]))
        size, corners = 8 * int(np.clip(max_size // 8, 4, 12)), np.array([0, 0, 1, 1], np.float32)
        crops = [_crop_image(train.images[row], corners, 1, size) for row in rows]
        return Samples(all_labels[rows], rows, np.stack(crops))
    image_indices = np.searchsorted(regions.starts, rows, side="right") - 1
    objects = list(zip(image_indices.tolist(), rows.tolist(), strict=True))

    def crop_objects(scale: float, size: int) -> Pixels:
        crops = [_crop_image(train.images[i], regions.corners[row], scale, size) for i, row in objects]
        return np.stack(crops)

    object_crops = crop_objects(_OBJECT_SCALE, _OBJECT_SIZE)
    contexts = crop_objects(_CONTEXT_SCALE, _CONTEXT_SIZE)
    positions = np.array([_compute_offsets(regions, index, row) for index, row in objects], np.float32)
    return Samples(all_labels[rows], image_indices, object_crops, contexts, positions)


def _select_balanced(labels: Indices, max_count: int) -> Indices:
    """Return at most `max_count` indices into `labels`, spread evenly over and within the largest classes."""
    counts = np.bincount(labels)
    classes = np.argsort(-counts, kind="stable")[: max_count // (2 * MIN_CLASS_SAMPLES)]
    classes = classes[counts[classes] >= MIN_CLASS_SAMPLES]
    limits = np.arange(1, _MAX_CLASS_SAMPLES + 1)
    limit = limits[np.minimum(counts[classes], limits[:, None]).sum(1) <= max_count][-1]
    selected = np.zeros(len(labels), bool)
    for label in classes:
        rows = np.flatnonzero(labels == label)
        selected[rows[np.linspace(0, len(rows) - 1, min(limit, len(rows))).astype(int)]] = True
    return np.flatnonzero(selected)


def _crop_image(image: Pixels, corners: Floats, scale: float, size: int) -> Pixels:
    """Crop the normalized box `corners`, enlarged by `scale`, and resize it to a square of `size`."""
    center, extent = (corners[:2] + corners[2:]) / 2, (corners[2:] - corners[:2]) * scale
    image_size = np.array(image.shape[1::-1])
    left, top = np.floor((center - extent / 2) * image_size).clip(0, image_size - 1).astype(int)
    right, bottom = np.ceil((center + extent / 2) * image_size).clip((left + 1, top + 1)).astype(int)
    # Striding bounds the pixels that are read from a large image.
    row_step, column_step = (max(1, length // (2 * size)) for length in (bottom - top, right - left))
    pixels = image[top:bottom:row_step, left:right:column_step]
    return np.asarray(Image.fromarray(pixels).resize((size, size), Image.Resampling.BILINEAR))


def _find_mask_regions(masks: Pixels) -> Boxes:
    """Return the bounding boxes of each class's largest connected regions in the first of `masks`."""
    starts, corners, labels = [0], [], []
    row_step, column_step = (-(-length // _MASK_SIZE) for length in masks.shape[1:])
    for mask in masks[:_MAX_MASKS, row_step // 2 :: row_step, column_step // 2 :: column_step]:
        for label in np.flatnonzero(np.bincount(mask.ravel())[:IGNORE_INDEX] >= _MIN_CLASS_PIXELS):
            components, _ = ndimage.label(mask == label, np.ones((3, 3)))
            areas, slices = np.bincount(components.ravel())[1:], ndimage.find_objects(components)
            for index in np.argsort(-areas, kind="stable")[:_MAX_REGIONS_PER_CLASS]:
                if areas[index] >= areas.max() / 4:
                    rows, columns = slices[index]
                    box = columns.start, rows.start, columns.stop, rows.stop
                    corners.append(np.divide(box, mask.shape[::-1] * 2))
                    labels.append(label)
        starts.append(len(labels))
        if len(labels) >= _MAX_MASK_REGIONS:
            break
    corner_array, crowd = np.array(corners, np.float32).reshape(-1, 4), np.zeros(len(labels), bool)
    return Boxes(np.array(starts), corner_array, np.array(labels, np.int64), crowd)


def _compute_offsets(boxes: Boxes, image_index: int, row: int) -> list[float]:
    """Return the horizontal offsets of box `row` from the image's center and from the other boxes."""
    start, stop = boxes.starts[image_index : image_index + 2]
    centers = (boxes.corners[start:stop, :2] + boxes.corners[start:stop, 2:]) / 2
    center = centers[row - start]
    offsets = center - centers[boxes.labels[start:stop] != boxes.labels[row]]
    if not len(offsets):
        return [center[0] - 0.5, 0, 0]
    nearest_offset = offsets[np.linalg.norm(offsets, axis=1).argmin(), 0]
    return [center[0] - 0.5, offsets[:, 0].mean(), np.tanh(nearest_offset * 20) / 4]
