"""Loads batches of images with their masks."""

import torch
from torch import Tensor

from nasmith.data.dataset import Dataset
from nasmith.data.loaders import ImageLoader, move_to_device_if_fits
from nasmith.data.masks import IGNORE_INDEX
from nasmith.data.transforms import Warp


class SegmentationLoader(ImageLoader):
    """Masks keep the dataset's size at any input size, so that the scores of all networks are comparable."""

    has_spatial_targets = True

    def __init__(self, dataset: Dataset, split: str, device: torch.device) -> None:
        super().__init__(dataset, split, device)
        self.masks = move_to_device_if_fits(torch.from_numpy(dataset.splits[split].masks), device)

    def get_targets(self, indices: Tensor) -> Tensor:
        return self.masks.index_select(0, indices.to(self.masks.device)).to(self.device)

    def warp_targets(self, targets: Tensor, warp: Warp) -> Tensor:
        return warp.apply_to_masks(targets, IGNORE_INDEX)
