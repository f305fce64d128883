"""Batches of images with the labels of several tasks."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from nasmith.data.loaders import BatchLoader, ImageLoader
from nasmith.data.transforms import Warp


class MultiTaskLoader(BatchLoader):
    """Combines `views`, one loader per task over the same images. A batch has a list of their targets."""

    has_spatial_targets = True

    def __init__(self, views: Sequence[ImageLoader]) -> None:
        self._views, self.device, self.input = views, views[0].device, views[0].input

    def __len__(self) -> int:
        return len(self._views[0])

    def _load_batch(self, index: Tensor) -> tuple[Tensor, list[Any]]:
        return self._views[0].get_inputs(index), [view.get_targets(index) for view in self._views]

    def warp_targets(self, targets: list[Any], warp: Warp) -> list[Any]:
        pairs = zip(self._views, targets, strict=True)
        return [loader.warp_targets(task_targets, warp) for loader, task_targets in pairs]
