"""Assigns ground-truth boxes to anchors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

POSITIVE_IOU = 0.5
_MAX_PAIR_COUNT = 2**23
"""The number of (box, anchor) pairs to compare at once, which bounds the memory used for crowded images."""


class Match(NamedTuple):
    positives: Tensor
    """The indices of the anchors that are assigned a box."""
    labels: Tensor
    offsets: Tensor
    """For each positive, the shift to its box's center in anchor sizes, and the log of the size ratios."""
    ignored: Tensor
    """The indices of other anchors that lie inside a crowd box, and so are not background."""


class DetectionTarget(NamedTuple):
    """The ground truth of one image. Boxes are (left, top, right, bottom) in input pixels."""

    boxes: Tensor
    labels: Tensor
    crowd: Tensor
    image_key: tuple[str, int] | None = None
    """The image's split and row, or None if it was augmented."""


def get_part_indices(parts: Sequence[Tensor]) -> Tensor:
    """Return, for each row of the concatenation of `parts`, the index of the part that it comes from."""
    counts = torch.tensor(list(map(len, parts))).to(parts[0].device, non_blocking=True)
    return torch.repeat_interleave(counts, output_size=sum(map(len, parts)))


def concatenate_targets(targets: Sequence[DetectionTarget]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the boxes, labels and crowd flags of all `targets`, and the image index of each box.

    Processing them together synchronizes with a GPU a few times per batch instead of per image.
    """
    boxes, labels, crowd, _ = zip(*targets, strict=True)
    return torch.cat(boxes), torch.cat(labels), torch.cat(crowd), get_part_indices(labels)


class AnchorMatcher:
    def __init__(self, anchors: Tensor) -> None:
        """Each row of `anchors` is (center x, center y, width, height)."""
        self._anchors = anchors
        centers, sizes = anchors.T.contiguous().split(2)
        self._low, self._high, self._areas = centers - sizes / 2, centers + sizes / 2, sizes.prod(0)

    def __call__(self, targets: Sequence[DetectionTarget]) -> list[Match]:
        """Return a match for each of `targets`. An anchor gets the box with the highest priority."""
        boxes, labels, crowd, image_indices = concatenate_targets(targets)
        chunk_size, chunks = max(1, _MAX_PAIR_COUNT // len(self._anchors)), []
        for start in range(0, max(1, len(boxes)), chunk_size):
            stop = start + chunk_size
            priorities = self._compute_priorities(boxes[start:stop], crowd[start:stop, None])
            box_indices, anchor_indices = priorities.nonzero().unbind(1)
            chunks.append((box_indices + start, anchor_indices, priorities[box_indices, anchor_indices]))
        box_indices, anchor_indices, priorities = map(torch.cat, zip(*chunks, strict=True))
        # Keep only the pair with the highest priority for each anchor of each image.
        keys = image_indices[box_indices] * len(self._anchors) + anchor_indices
        order = (4 * keys - priorities.double()).argsort(stable=True)
        order = order[keys[order].diff(prepend=keys.new_full([1], -1)) > 0]
        # Group the pairs by image, with the positives before the ignored anchors.
        groups, permutation = (2 * image_indices + crowd)[box_indices[order]].sort(stable=True)
        box_indices, anchor_indices = box_indices[order[permutation]], anchor_indices[order[permutation]]
        low, high = boxes[box_indices].split(2, 1)
        centers, sizes = self._anchors[anchor_indices].split(2, 1)
        offsets = torch.cat([((low + high) / 2 - centers) / sizes, ((high - low) / sizes).log()], 1)
        counts = groups.bincount(minlength=2 * len(targets)).tolist()
        positive_columns = (x.split(counts)[::2] for x in (anchor_indices, labels[box_indices], offsets))
        return list(map(Match, *positive_columns, anchor_indices.split(counts)[1::2]))

    def _compute_priorities(self, boxes: Tensor, crowd: Tensor) -> Tensor:
        """Return the match priorities of `boxes`, with shape (box_count, anchor_count).

        The priority is 1 + IoU for a box's best anchor, and the IoU for other anchors with an IoU of at least
        `POSITIVE_IOU`. If `crowd` is set for the box, it is `POSITIVE_IOU / 2` for the anchors with over half
        their area inside the box. It is 0 otherwise.
        """
        intersections = self._compute_overlaps(boxes, 0).mul_(self._compute_overlaps(boxes, 1))
        box_areas = (boxes[:, 2:] - boxes[:, :2]).prod(1, keepdim=True)
        ious = intersections / (self._areas + box_areas - intersections)
        # A small box has the same IoU with many anchors of one size. The distance breaks the tie.
        distances = (self._anchors[:, 0] - boxes[:, ::2].mean(1, keepdim=True)).abs_()
        distances += (self._anchors[:, 1] - boxes[:, 1::2].mean(1, keepdim=True)).abs_()
        best_anchors = (ious * (1 - 1e-4 * distances)).argmax(1, keepdim=True)
        ious.scatter_(1, best_anchors, 1 + ious.gather(1, best_anchors))
        crowd_priorities = (2 * intersections > self._areas) * (POSITIVE_IOU / 2)
        return torch.where(crowd, crowd_priorities, ious * (ious >= POSITIVE_IOU))

    def _compute_overlaps(self, boxes: Tensor, axis: int) -> Tensor:
        """Return the length by which each of `boxes` overlaps each anchor along `axis` (0 for x, 1 for y)."""
        high = boxes[:, 2 + axis, None].minimum(self._high[axis])
        return (high - boxes[:, axis, None].maximum(self._low[axis])).relu_()
