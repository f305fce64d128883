"""Compares the boxes or masks of two images."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from nasmith.data.boxes import Boxes
from nasmith.data.masks import IGNORE_INDEX, Masks
from nasmith.data.source import Source

_MIN_IOU = 0.3
_MASK_SIZE = 128


def create_annotation_matcher(source: Source) -> Callable[[int, int], bool]:
    """Return a predicate on two image indices of `source`: the same class, or mostly the same objects."""

    @lru_cache(2**16)
    def get_boxes(index: int) -> Boxes:
        if source.masks:
            return _compute_class_extents(source.masks, index)
        assert source.boxes
        return source.boxes.take(np.array([index]))

    if source.class_boxes:
        return lambda first, second: _match_boxes(get_boxes(first), get_boxes(second))
    return lambda first, second: bool(source.labels[first] == source.labels[second])


def _match_boxes(boxes: Boxes, other_boxes: Boxes) -> bool:
    """Return whether most boxes overlap a box of their class in the other image, or there are no boxes."""
    top_left = np.maximum(boxes.corners[:, None, :2], other_boxes.corners[:, :2])
    bottom_right = np.minimum(boxes.corners[:, None, 2:], other_boxes.corners[:, 2:])
    intersection = (bottom_right - top_left).clip(min=0).prod(2)
    union = boxes.sizes.prod(1)[:, None] + other_boxes.sizes.prod(1) - intersection
    matches = (intersection >= _MIN_IOU * union) & (boxes.labels[:, None] == other_boxes.labels)
    box_count = sum(matches.shape)
    return bool(2 * (matches.any(0).sum() + matches.any(1).sum()) > box_count or not box_count)


def _compute_class_extents(masks: Masks, index: int) -> Boxes:
    """Return the bounding box of each class in the mask of image `index`."""
    mask = np.frombuffer(masks.read(index, (_MASK_SIZE, _MASK_SIZE)), np.uint8).reshape(_MASK_SIZE, -1)
    extents = Boxes.from_label_lists([np.unique(mask[mask != IGNORE_INDEX]).tolist()])
    for corners, label in zip(extents.corners, extents.labels, strict=True):
        rows, columns = np.nonzero(mask == label)
        corners[:] = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) / _MASK_SIZE
    return extents
