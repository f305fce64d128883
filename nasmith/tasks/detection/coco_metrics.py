"""Computes COCO average precision with faster-coco-eval."""

from collections.abc import Sequence

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from numpy.typing import NDArray
from torch import Tensor

from nasmith.tasks.detection.anchor_matcher import DetectionTarget

Detections = tuple[Tensor, Tensor, Tensor]
"""Boxes as (left, top, right, bottom), scores and labels."""


class CocoEvaluation:
    def __init__(
        self,
        targets: Sequence[DetectionTarget],
        detections: Sequence[Detections],
        num_classes: int,
        limit: int,
    ) -> None:
        """`targets` and `detections` have an item per image. `limit` caps each image's detections."""
        self.image_count, self._limit = len(targets), limit
        ground_truth = [(target.boxes, target.crowd.long(), target.labels) for target in targets]
        unpadded = [(boxes[s > 0], s[s > 0], labels[s > 0]) for boxes, s, labels in detections]
        self._targets = _to_coco(ground_truth, "iscrowd", num_classes)
        self._results = _to_coco(unpadded, "score", num_classes)

    def compute_precisions(self, image_indices: Sequence[int] | None = None) -> NDArray[np.float64]:
        """Return the AP on `image_indices`, or on all images, by IoU threshold (0.5 to 0.95) and by class.

        The AP is NaN for a class that has no box in these images.
        """
        evaluator = COCOeval_faster(self._targets, self._results, "bbox", print_function=lambda *_: None)
        params = evaluator.params
        params.imgIds = [i + 1 for i in (range(self.image_count) if image_indices is None else image_indices)]
        params.areaRng, params.areaRngLbl, params.maxDets = [[0, 1e10]], ["all"], [self._limit]
        evaluator.evaluate()
        evaluator.accumulate()
        curves = evaluator.eval["precision"][..., 0, 0]
        return np.asarray(np.where(curves < 0, np.nan, curves).mean(1))


def summarize_precisions(precisions: NDArray[np.float64]) -> dict[str, float]:
    """Return the metrics `ap` and `ap50`, averaged over the classes for which `precisions` is not NaN."""
    valid = precisions[:, ~np.isnan(precisions[0])]
    return {"ap": float(valid.mean()), "ap50": float(valid[0].mean())} if valid.size else {"ap": 0, "ap50": 0}


def _to_coco(images: Sequence[Detections], field: str, num_classes: int) -> COCO:
    """Convert the (boxes, values, labels) of `images` to a COCO dataset, with the values under `field`.

    All ids start at 1, because COCO's matching uses 0 for no match.
    """
    annotations: list[dict[str, object]] = []
    for image_id, columns in enumerate(images, 1):
        for (left, top, right, bottom), value, label in zip(*(c.tolist() for c in columns), strict=True):
            width, height = right - left, bottom - top
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label + 1}
            box = {"bbox": [left, top, width, height], "area": width * height, "iscrowd": 0, field: value}
            annotations.append(ids | box)
    counts = {"images": len(images), "categories": num_classes}
    sections = {name: [{"id": index + 1} for index in range(count)] for name, count in counts.items()}
    return COCO({**sections, "annotations": annotations})
