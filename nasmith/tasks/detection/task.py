"""The detection task, which predicts a box and a class for each object."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL.Image import Image

from nasmith.tasks.base import Arrays, Prediction, PredictionOptions, Size, Task
from nasmith.tasks.defaults import DENSE_PREDICTION
from nasmith.tasks.visualization import draw_boxes

if TYPE_CHECKING:
    import torch

    from nasmith.data.dataset import Dataset, Split
    from nasmith.data.loaders import ImageLoader

MAX_DRAWN_BOXES = 200


class Detection(Task):
    name = "detection"
    metrics = ("ap", "ap50")
    output_names = ("boxes", "scores", "labels")
    default_head = "retinanet"
    first_read_path = 1
    pyramid_defaults = DENSE_PREDICTION
    export_description = (
        "An object detector. Boxes are left, top, right and bottom in pixels, best first. Score 0 is padding."
    )
    count_label = "Boxes of"
    preview_size = 400
    torchvision_module, transformers_class = "torchvision.models.detection", "AutoModelForObjectDetection"

    def create_loader(self, dataset: Dataset, split: str, device: torch.device) -> ImageLoader:
        from nasmith.tasks.detection.loader import DetectionLoader

        return DetectionLoader(dataset, split, device)

    def postprocess(self, outputs: Arrays, image_size: Size, options: PredictionOptions) -> Prediction:
        scale = np.tile(np.divide(image_size, options.input_size[::-1]), 2)
        boxes = [
            {"class": options.classes[label], "score": float(score), "box": (box * scale).round(1).tolist()}
            for box, score, label in zip(*outputs, strict=True)
            if score > 0 and score >= options.min_score
        ]
        return {"boxes": boxes}

    def draw_prediction(
        self, load_image: Callable[[], Image], prediction: Prediction, classes: Sequence[str]
    ) -> Image:
        return draw_boxes(load_image(), prediction["boxes"], classes)

    def describe_prediction(self, prediction: Mapping[str, Any], top: int) -> str:
        counts = Counter(box["class"] for box in prediction["boxes"]).most_common()
        return ", ".join(f"{count} {name}" for name, count in counts) or "nothing"

    def draw_labels(self, image: Image, split: Split, row: int, classes: Sequence[str]) -> tuple[Image, str]:
        assert split.boxes
        boxes = split.boxes.take(np.array([row]))
        drawn_boxes = [
            {"class": classes[label], "box": (box * np.tile(image.size, 2)).tolist()}
            for box, label in zip(boxes.corners[:MAX_DRAWN_BOXES], boxes.labels, strict=False)
        ]
        return draw_boxes(image, drawn_boxes, classes), f"boxes: {len(boxes.labels)}"

    def normalize_outputs(self, outputs: Arrays, input_size: Size) -> Arrays:
        return [outputs[0] / np.tile(input_size, 2), *outputs[1:]]

    def create_pseudo_labels(self, outputs: Arrays, image_size: Size, min_score: float) -> dict[str, Any]:
        boxes, scores, labels = outputs[0].astype(float).clip(0, 1).round(5), *outputs[1:]
        keep = (scores >= min_score) & (boxes[:, 2:] > boxes[:, :2]).all(1)
        rows = zip(boxes[keep].tolist(), labels[keep].tolist(), strict=True)
        return {"objects": [{"box": box, "label": label} for box, label in rows]}
