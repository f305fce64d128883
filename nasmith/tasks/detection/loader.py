"""Loads batches of images with their boxes."""

import torch
from torch import Tensor

from nasmith.data.dataset import Dataset
from nasmith.data.loaders import ImageLoader
from nasmith.data.transforms import Warp
from nasmith.schemas.data import Input
from nasmith.tasks.detection.anchor_matcher import DetectionTarget, concatenate_targets

MIN_VISIBLE_FRACTION = 0.3
"""A box with less of its area inside the augmented image becomes a crowd: neither object nor background."""


class DetectionLoader(ImageLoader):
    has_spatial_targets = True

    def __init__(self, dataset: Dataset, split: str, device: torch.device) -> None:
        boxes = dataset.splits[split].boxes
        assert boxes
        self._split, self._row_offsets = split, boxes.starts.tolist()
        self._normalized_boxes, *self._columns = (torch.tensor(column, device=device) for column in boxes[1:])
        super().__init__(dataset, split, device)

    def _get_target(self, row: int) -> DetectionTarget:
        box_rows = slice(self._row_offsets[row], self._row_offsets[row + 1])
        boxes, labels, crowd = (column[box_rows] for column in (self._pixel_boxes, *self._columns))
        return DetectionTarget(boxes, labels, crowd, (self._split, row))

    def get_targets(self, indices: Tensor) -> list[DetectionTarget]:
        return list(map(self._get_target, indices.tolist()))

    def warp_targets(self, targets: list[DetectionTarget], warp: Warp) -> list[DetectionTarget]:
        """Apply `warp` to the boxes of `targets`, clip them to the image, and drop those with no area."""
        boxes, labels, crowd, image_indices = concatenate_targets(targets)
        scale, shift = (part[image_indices, None] for part in warp.get_pixel_transform(self._size))
        transformed = (boxes.view(-1, 2, 2) * scale + shift).sort(1).values
        clipped = transformed.clamp(min=0).minimum(self._size)
        areas, visible_areas = ((box[:, 1] - box[:, 0]).prod(1) for box in (transformed, clipped))
        crowd = crowd | (visible_areas < MIN_VISIBLE_FRACTION * areas)
        keep = (visible_areas > 1e-3).nonzero()[:, 0]
        counts = image_indices[keep].bincount(minlength=len(targets)).tolist()
        columns = (column[keep].split(counts) for column in (clipped.flatten(1), labels, crowd))
        return list(map(DetectionTarget, *columns))

    def _set_input(self, input_spec: Input) -> None:
        super()._set_input(input_spec)
        self._size = self._normalized_boxes.new_tensor(input_spec.size[::-1])
        self._pixel_boxes = self._normalized_boxes * self._size.repeat(2)
