"""Cross-entropy, accuracy and balanced accuracy."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nasmith.schemas.results import TestSplitResult
from nasmith.tasks.criterion import Criterion, CriterionContext, OutputBatches


class ClassificationCriterion(Criterion):
    def __init__(self, context: CriterionContext, get_logits: Callable[[Any], Tensor] = lambda x: x) -> None:
        """`get_logits` converts the network's outputs to logits of shape (batch, classes)."""
        self._num_classes, self._get_logits = len(context.dataset.summary.classes), get_logits
        self._label_smoothing = context.recipe.label_smoothing
        self._is_balanced = context.metric == "balanced_accuracy"
        # With the log prior added in the loss, the network learns the logits of a balanced dataset
        # (Menon et al., ICLR 2021), so it needs neither resampling nor a correction at inference.
        labels = torch.tensor(context.dataset.splits["train"].labels[: context.recipe.images])
        counts = labels.to(context.device).bincount(minlength=self._num_classes).clamp(min=1)
        self._log_prior = (counts / counts.sum()).log() * self._is_balanced

    def compute_loss(self, outputs: Any, targets: Tensor) -> Tensor:
        logits = self._get_logits(outputs) + self._log_prior
        return functional.cross_entropy(logits, targets, label_smoothing=self._label_smoothing)

    def evaluate(self, batches: OutputBatches) -> dict[str, float]:
        return self._compute_metrics(*self._score_images(batches))

    def evaluate_test(self, batches: OutputBatches, epochs: float) -> TestSplitResult:
        labels, hits, losses = self._score_images(batches)
        bits = [["0"] for _ in range(self._num_classes)]
        for label, hit in zip(labels.tolist(), hits.tolist(), strict=True):
            bits[label].append("01"[hit])
        bitmasks = [f"{int(''.join(row), 2):x}" for row in bits]
        metrics = self._compute_metrics(labels, hits, losses)
        return TestSplitResult(metrics=metrics, epochs=epochs, hits=bitmasks)

    def is_above_chance(self, metrics: dict[str, float]) -> bool:
        return metrics["accuracy"] >= 1 / self._num_classes

    def _score_images(self, batches: OutputBatches) -> list[Tensor]:
        """Return the label of each image in `batches`, whether it was predicted correctly, and its loss."""
        parts = []
        for outputs, targets in batches:
            logits = self._get_logits(outputs)
            losses = functional.cross_entropy(logits, targets, reduction="none")
            parts.append((targets, logits.argmax(1) == targets, losses))
        return [torch.cat(column).cpu() for column in zip(*parts, strict=True)]

    def _compute_metrics(self, labels: Tensor, hits: Tensor, losses: Tensor) -> dict[str, float]:
        class_counts = labels.bincount(minlength=self._num_classes)
        recall = labels[hits].bincount(minlength=self._num_classes).double() / class_counts
        class_losses = labels.bincount(losses, minlength=self._num_classes) / class_counts
        return {
            "accuracy": hits.double().mean().item(),
            "balanced_accuracy": recall[class_counts > 0].mean().item(),
            "loss": (class_losses[class_counts > 0].mean() if self._is_balanced else losses.mean()).item(),
        }
