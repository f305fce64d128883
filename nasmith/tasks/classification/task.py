"""The classification task, which predicts one class for each image."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL.Image import Image

from nasmith.tasks.base import Arrays, Prediction, PredictionOptions, Size, Task
from nasmith.tasks.defaults import FINE_TUNING, FROM_SCRATCH

if TYPE_CHECKING:
    from nasmith.data.dataset import Split
    from nasmith.tasks.criterion import Criterion, CriterionContext


class Classification(Task):
    name = "classification"
    metrics = ("accuracy", "balanced_accuracy")
    default_head = "mean_pool"
    default_space, default_photo_space = "stages", "backbone"
    default_cost = "params"
    first_read_path = 3
    pyramid_defaults = FROM_SCRATCH._replace(batch_size=FINE_TUNING.batch_size, export_seconds=12)
    calibration_prior = (0.0, -0.45, 0.01)
    export_description = "An image classifier. `logits` is N x classes."
    preview_size, preview_count = 128, 24
    has_spatial_labels = False
    min_class_count = 2
    torchvision_module, transformers_class = "torchvision.models", "AutoModelForImageClassification"

    def create_criterion(self, context: CriterionContext) -> Criterion:
        from nasmith.tasks.classification.criterion import ClassificationCriterion

        return ClassificationCriterion(context)

    def postprocess(self, outputs: Arrays, image_size: Size, options: PredictionOptions) -> Prediction:
        (logits,) = outputs
        scores = np.exp(logits - logits.max())
        indices = np.argsort(-scores)[: options.top]
        probabilities = {options.classes[i]: float(scores[i] / scores.sum()) for i in indices}
        return {"class": next(iter(probabilities)), "probabilities": probabilities}

    def describe_prediction(self, prediction: Mapping[str, Any], top: int) -> str:
        return ", ".join(f"{name} {value:.1%}" for name, value in prediction["probabilities"].items())

    def caption_prediction(
        self, prediction: Prediction, split: Split, row: int, classes: Sequence[str]
    ) -> tuple[str, bool]:
        predicted, expected = prediction["class"], classes[split.labels[row]]
        caption = f"{predicted}, {prediction['probabilities'][predicted]:.0%}"
        return (caption, False) if predicted == expected else (f"{caption}; is {expected}", True)

    def draw_labels(self, image: Image, split: Split, row: int, classes: Sequence[str]) -> tuple[Image, str]:
        return image, classes[split.labels[row]]

    def create_pseudo_labels(self, outputs: Arrays, image_size: Size, min_score: float) -> dict[str, Any]:
        return {"label": int(outputs[0].argmax())}
