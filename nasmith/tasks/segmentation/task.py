"""The segmentation task, which predicts a class for each pixel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL.Image import Image, Resampling, fromarray

from nasmith.data.masks import IGNORE_INDEX
from nasmith.tasks.base import Arrays, Prediction, PredictionOptions, Size, Task
from nasmith.tasks.defaults import DENSE_PREDICTION
from nasmith.tasks.visualization import create_palette_image, draw_mask

if TYPE_CHECKING:
    import torch

    from nasmith.data.dataset import Dataset, Split
    from nasmith.data.loaders import ImageLoader
    from nasmith.tasks.criterion import Criterion, CriterionContext


class Segmentation(Task):
    name = "segmentation"
    metrics = ("miou",)
    default_head = "pixel_classifier"
    first_read_path = 0
    pyramid_defaults = DENSE_PREDICTION._replace(export_seconds=12)
    export_description = "A semantic segmenter. `logits` is N x classes x height x width."
    count_label = "Images that show"
    preview_size = 340
    max_class_count = IGNORE_INDEX - 1
    torchvision_module = "torchvision.models.segmentation"
    transformers_class = "AutoModelForSemanticSegmentation"

    def create_loader(self, dataset: Dataset, split: str, device: torch.device) -> ImageLoader:
        from nasmith.tasks.segmentation.loader import SegmentationLoader

        return SegmentationLoader(dataset, split, device)

    def create_criterion(self, context: CriterionContext) -> Criterion:
        from nasmith.tasks.segmentation.criterion import SegmentationCriterion

        return SegmentationCriterion(context)

    def postprocess(self, outputs: Arrays, image_size: Size, options: PredictionOptions) -> Prediction:
        # Upsampling the logits instead of the class indices keeps the outlines smooth.
        (logits,), classes = outputs, options.classes
        max_logits = np.full(image_size[::-1], -np.inf, np.float32)
        indices = np.zeros(max_logits.shape, np.uint8)
        for index in np.unique(logits.argmax(0)):
            channel = _resize_channel(logits[index], image_size)
            np.copyto(indices, np.uint8(index), where=channel > max_logits)
            np.maximum(max_logits, channel, out=max_logits)
        return {"areas": _compute_areas(indices, classes), "mask": create_palette_image(indices)}

    def draw_prediction(
        self, load_image: Callable[[], Image], prediction: Prediction, classes: Sequence[str]
    ) -> Image:
        return draw_mask(load_image(), prediction["mask"], classes, list(prediction["areas"]))

    def describe_prediction(self, prediction: Mapping[str, Any], top: int) -> str:
        return ", ".join(f"{name} {area:.0%}" for name, area in islice(prediction["areas"].items(), top))

    def draw_labels(self, image: Image, split: Split, row: int, classes: Sequence[str]) -> tuple[Image, str]:
        assert split.masks is not None
        class_names = list(_compute_areas(split.masks[row], classes))
        mask = create_palette_image(split.masks[row]).resize(image.size, Resampling.NEAREST)
        return draw_mask(image, mask, classes, class_names) if class_names else image, ""

    def create_pseudo_labels(self, outputs: Arrays, image_size: Size, min_score: float) -> dict[str, Any]:
        from scipy.special import softmax

        # With `min_score` of at least 0.5, one class at most reaches it, so each is upsampled separately.
        mask, probabilities = np.full(image_size[::-1], IGNORE_INDEX, np.uint8), softmax(outputs[0], axis=0)
        for index in np.flatnonzero(probabilities.max((1, 2)) >= min_score):
            mask[_resize_channel(probabilities[index], image_size) >= min_score] = index
        return {"mask": fromarray(mask)}


def _resize_channel(values: Any, size: Size) -> Any:
    """Resize the 2D float array `values` bilinearly to `size` (width, height)."""
    return np.asarray(fromarray(values).resize(size, Resampling.BILINEAR))


def _compute_areas(mask: Any, classes: Sequence[str]) -> dict[str, float]:
    """Return the fraction of the pixels of `mask` for each class that is present, largest first."""
    areas = np.bincount(mask.ravel(), minlength=len(classes))[: len(classes)] / mask.size
    return {classes[i]: float(areas[i]) for i in np.argsort(-areas) if areas[i]}
