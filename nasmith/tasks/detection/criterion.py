"""The base class of detection criteria, with the evaluation that they share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from nasmith.schemas.data import BoxFit
from nasmith.schemas.results import JackknifeStatistics, TestSplitResult
from nasmith.tasks.criterion import Criterion, CriterionContext, OutputBatches
from nasmith.tasks.detection.anchor_matcher import DetectionTarget
from nasmith.tasks.detection.coco_metrics import CocoEvaluation, Detections, summarize_precisions
from nasmith.utils.statistics import JACKKNIFE_GROUP_COUNT


class DetectionCriterion(Criterion):
    """Computes COCO's average precision. Subclasses implement `compute_summed_loss` and `decode`."""

    def __init__(self, context: CriterionContext) -> None:
        summary = context.dataset.summary
        self._num_classes, self._metric = len(summary.classes), context.metric
        self._max_detections = (summary.box_fit or BoxFit()).detections

    @abstractmethod
    def compute_summed_loss(self, outputs: Any, targets: Sequence[DetectionTarget]) -> tuple[Tensor, int]:
        """Return the loss of `outputs` summed over `targets`, and the positive count that normalizes it."""

    @abstractmethod
    def decode(self, outputs: Any) -> Detections:
        """Return the xyxy boxes in input pixels, scores and labels for `outputs`. A score of 0 is padding."""

    def compute_loss(self, outputs: Any, targets: Sequence[DetectionTarget]) -> Tensor:
        total, positive_count = self.compute_summed_loss(outputs, targets)
        return total / (positive_count + 1)

    def evaluate(self, batches: OutputBatches) -> dict[str, float]:
        evaluation, loss = self._collect_detections(batches)
        return {**summarize_precisions(evaluation.compute_precisions()), "loss": loss}

    def evaluate_test(self, batches: OutputBatches, epochs: float) -> TestSplitResult:
        evaluation, loss = self._collect_detections(batches)
        precisions, indices = evaluation.compute_precisions(), range(evaluation.image_count)
        group_count = min(JACKKNIFE_GROUP_COUNT, len(indices))
        groups = range(group_count if group_count > 1 else 0)
        subsets = ([i for i in indices if i % group_count != group] for group in groups)
        scores = [
            summarize_precisions(evaluation.compute_precisions(subset))[self._metric] for subset in subsets
        ]
        class_scores = precisions[0] if self._metric == "ap50" else precisions.mean(0)
        per_class = [None if np.isnan(score) else score for score in class_scores.tolist()]
        statistics = JackknifeStatistics(per_class=per_class, jackknife=scores)
        metrics = {**summarize_precisions(precisions), "loss": loss}
        return TestSplitResult(metrics=metrics, epochs=epochs, spread=statistics)

    def is_above_chance(self, metrics: dict[str, float]) -> bool:
        return metrics["ap50"] > 0

    def _collect_detections(self, batches: OutputBatches) -> tuple[CocoEvaluation, float]:
        """Return the evaluation of all `batches`, and their mean loss."""
        all_targets, detections, total, positive_count = list[DetectionTarget](), list[Detections](), 0.0, 1
        for outputs, targets in batches:
            loss, count = self.compute_summed_loss(outputs, targets)
            total, positive_count = total + loss.item(), positive_count + count
            all_targets += targets
            detections += zip(*(part.cpu() for part in self.decode(outputs)), strict=True)
        evaluation = CocoEvaluation(all_targets, detections, self._num_classes, self._max_detections)
        return evaluation, total / positive_count
