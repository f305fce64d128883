"""The bounding boxes of a detection dataset, and the input size and anchors derived from them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nasmith.data.arrays import Booleans, Floats, Indices
from nasmith.schemas.data import BoxFit

_SMALL_OBJECT_SIZE = 24
"""The median size in pixels that objects of a small class should have at the default input size."""
_INPUT_SIZE_RANGE = (256, 640)
"""Bounds on the square root of the default input's area."""
_DETECTION_COUNT_RANGE = (100, 1000)


class Boxes(NamedTuple):
    """Boxes grouped by image: those of image i are rows `starts[i]` up to `starts[i + 1]`.

    The field names are the keys of `boxes.safetensors` in the dataset cache.
    """

    starts: Indices
    corners: Floats
    """Left, top, right and bottom, in normalized coordinates of the upright image."""
    labels: Indices
    crowd: Booleans
    """Marks regions whose objects have no individual boxes. Detections in them are not scored."""

    @classmethod
    def from_label_lists(cls, label_lists: Sequence[Sequence[int]]) -> "Boxes":
        """Create a full-image box for each label in `label_lists`, which has one list per image."""
        labels = np.array([label for image_labels in label_lists for label in image_labels], np.int64)
        corners = np.tile(np.array([0, 0, 1, 1], np.float32), (len(labels), 1))
        return cls(np.cumsum([0, *map(len, label_lists)]), corners, labels, np.zeros(len(labels), bool))

    @property
    def image_indices(self) -> Indices:
        """The image index of each box."""
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))

    @property
    def sizes(self) -> Floats:
        """The normalized width and height of each box."""
        return self.corners[:, 2:] - self.corners[:, :2]

    def take(self, indices: Indices) -> "Boxes":
        """Return the boxes of the images `indices`, in that order."""
        counts = self.starts[1:][indices] - self.starts[indices]
        starts = np.concatenate([[0], np.cumsum(counts)])
        rows = np.arange(starts[-1]) + np.repeat(self.starts[indices] - starts[:-1], counts)
        return Boxes(starts, self.corners[rows], self.labels[rows], self.crowd[rows])

    def get_rarest_labels(self, class_count: int) -> Indices:
        """Return each image's rarest label, or `class_count` if it has no box, to stratify splits by."""
        return find_rarest_labels(self.labels, self.image_indices, len(self.starts) - 1, class_count)

    def order_by_class_coverage(self, indices: Indices) -> Indices:
        """Return the image `indices`, with the first image that contains each class moved to the front."""
        boxes = self.take(indices)
        first_rows = np.unique(boxes.labels[~boxes.crowd], return_index=True)[1]
        first_images = boxes.image_indices[~boxes.crowd][first_rows]
        return indices[np.argsort(~np.isin(np.arange(len(indices)), first_images), kind="stable")]


def find_rarest_labels(labels: Indices, groups: Indices, group_count: int, class_count: int) -> Indices:
    """Return each group's label that is least frequent in `labels`, or `class_count` if the group is empty.

    `groups` gives the group of each label, as an index below `group_count`.
    """
    by_rarity = np.append(np.argsort(np.bincount(labels, minlength=class_count), kind="stable"), class_count)
    ranks = np.full(group_count, class_count)
    np.minimum.at(ranks, groups, np.argsort(by_rarity)[labels])
    return np.take(by_rarity, ranks)


def compute_detection_input_size(boxes: Boxes, image_sizes: Indices) -> tuple[int, int]:
    """Return the default (height, width) for detecting `boxes`, without upscaling the images by much.

    `image_sizes` holds each image's width and height.
    """
    box_sizes = np.sqrt(boxes.sizes.prod(1))
    class_medians = [np.median(box_sizes[boxes.labels == label]) for label in np.unique(boxes.labels)] or [1]
    size = np.clip(_SMALL_OBJECT_SIZE / np.quantile(class_medians, 0.1, method="lower"), *_INPUT_SIZE_RANGE)
    native_size = np.median(np.sqrt(image_sizes.prod(1)))
    return compute_input_size(min(size, max(native_size, 64)), image_sizes)


def compute_input_size(size: float, image_sizes: Indices) -> tuple[int, int]:
    """Return (height, width) with about the area `size` ** 2 and the mean aspect ratio of `image_sizes`."""
    aspect_ratio = np.exp(np.log(image_sizes[:, 0] / image_sizes[:, 1]).mean())
    return round_input_size(size, np.clip(aspect_ratio, 1 / 8, 8), 32)


def round_input_size(size: float, aspect_ratio: float, stride: int) -> tuple[int, int]:
    """Return (height, width) as multiples of `stride`, for an area of `size` squared and `aspect_ratio`."""
    stretch = math.sqrt(aspect_ratio)
    return max(round(size / stretch / stride), 1) * stride, max(round(size * stretch / stride), 1) * stride


def compute_box_fit(boxes: Boxes, input_size: tuple[int, int]) -> BoxFit:
    """Return the anchors and the detection limit for `boxes` at `input_size`, which is (height, width)."""
    widths, heights = (boxes.sizes[~boxes.crowd] * input_size[::-1]).T
    # The smallest anchors are 8 times the scale. Below a scale of 2, they leave gaps between positions.
    scale = np.clip(np.quantile(np.sqrt(widths * heights), 0.1) / 8, 2, 4)
    low, median, high = np.quantile(widths / heights, [0.1, 0.5, 0.9])
    ratios = np.clip([min(low, median / 1.4), median, max(high, median * 1.4)], 0.05, 20).round(2).tolist()
    detection_count = np.clip(np.diff(boxes.starts).max(), *_DETECTION_COUNT_RANGE)
    return BoxFit(anchor_scale=round(2 * scale) / 2, anchor_ratios=ratios, detections=detection_count)
