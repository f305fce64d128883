"""Cross-entropy over pixels, and mean intersection over union."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nasmith.data.masks import IGNORE_INDEX
from nasmith.schemas.results import JackknifeStatistics, TestSplitResult
from nasmith.tasks.criterion import Criterion, CriterionContext, OutputBatches
from nasmith.utils.statistics import JACKKNIFE_GROUP_COUNT

CLASS_WEIGHT_EXPONENT = 0.25
"""A class's weight is its pixel fraction to the negative of this power, as mIoU weights classes equally."""
SAMPLE_IMAGE_COUNT = 1000
"""The number of training masks from which the pixel fractions are estimated."""


class SegmentationCriterion(Criterion):
    def __init__(
        self, context: CriterionContext, list_logits: Callable[[Any], Sequence[Tensor]] = lambda x: [x]
    ) -> None:
        """`list_logits` converts the network's outputs to NCHW logits for each exit, at any resolution."""
        if "pixel_counts" not in context.cache:
            masks = torch.from_numpy(context.dataset.splits["train"].masks)[:SAMPLE_IMAGE_COUNT]
            num_classes = len(context.dataset.summary.classes)
            context.cache["pixel_counts"] = masks.flatten().bincount(minlength=num_classes)[:num_classes]
        counts, exponent = context.cache["pixel_counts"].to(context.device), CLASS_WEIGHT_EXPONENT
        fractions = (counts / counts.sum().clamp(min=1)).clamp(min=1e-4)
        self._weights = fractions**-exponent / (fractions ** (1 - exponent)).sum()
        self._list_logits = list_logits

    def compute_loss(self, outputs: Any, targets: Tensor) -> Tensor:
        exits = self._list_logits(outputs)
        total = sum(self._compute_summed_loss(_upsample_logits(logits, targets), targets) for logits in exits)
        return total / (len(exits) * (targets != IGNORE_INDEX).sum().clamp(min=1))

    def is_above_chance(self, metrics: dict[str, float]) -> bool:
        return metrics["accuracy"] >= 1 / len(self._weights)

    def evaluate(self, batches: OutputBatches) -> dict[str, float]:
        return self._evaluate_groups(batches)[0]

    def evaluate_test(self, batches: OutputBatches, epochs: float) -> TestSplitResult:
        metrics, groups = self._evaluate_groups(batches)
        total = groups.sum(0)
        per_class = [None if iou.isnan() else iou.item() for iou in _compute_ious(total)]
        scores = [_compute_miou(total - group) for group in groups if len(groups) > 1]
        statistics = JackknifeStatistics(per_class=per_class, jackknife=scores)
        return TestSplitResult(metrics=metrics, epochs=epochs, spread=statistics)

    def _compute_summed_loss(self, logits: Tensor, masks: Tensor) -> Tensor:
        labels = masks.long()
        return functional.cross_entropy(
            logits, labels, self._weights, ignore_index=IGNORE_INDEX, reduction="sum"
        )

    def _evaluate_groups(self, batches: OutputBatches) -> tuple[dict[str, float], Tensor]:
        """Return the metrics over `batches`, and pixel counts of shape (jackknife groups, 3, classes).

        The three counts are of correct, labeled and predicted pixels.
        """
        num_classes, loss, image_count = len(self._weights), 0.0, 0
        groups = torch.zeros(JACKKNIFE_GROUP_COUNT, 3, num_classes, dtype=torch.float64)
        for outputs, masks in batches:
            logits = _upsample_logits(self._list_logits(outputs)[-1], masks)
            loss += self._compute_summed_loss(logits, masks).item()
            for mask, predicted in zip(masks.int(), logits.max(1).indices, strict=True):
                # Ignored pixels are counted beyond the end of the confusion matrix.
                counts = (mask * num_classes + predicted).flatten().bincount(minlength=num_classes**2)
                matrix = counts[: num_classes**2].view(num_classes, num_classes).cpu()
                group = image_count % JACKKNIFE_GROUP_COUNT
                groups[group] += torch.stack([matrix.diag(), matrix.sum(1), matrix.sum(0)])
                image_count += 1
        total = groups.sum(0)
        correct_count, labeled_count, _ = total.sum(1).tolist()
        accuracy, loss = correct_count / max(1, labeled_count), loss / max(1, labeled_count)
        return {"miou": _compute_miou(total), "accuracy": accuracy, "loss": loss}, groups[:image_count]


def _upsample_logits(logits: Tensor, masks: Tensor) -> Tensor:
    return functional.interpolate(logits, masks.shape[1:], mode="bilinear")


def _compute_ious(counts: Tensor) -> Tensor:
    """Return each class's IoU from its correct, labeled and predicted pixel `counts`.

    The IoU is NaN for a class that occurs in no mask. Predicting it still lowers the true class's IoU.
    """
    correct, labeled, predicted = counts
    return torch.where(labeled > 0, correct / (labeled + predicted - correct), torch.nan)


def _compute_miou(counts: Tensor) -> float:
    return _compute_ious(counts).nanmean().nan_to_num().item()
