"""RetinaNet's focal loss and box regression loss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nasmith.models.heads.retinanet import DetectionPostprocessor
from nasmith.tasks.criterion import CriterionContext
from nasmith.tasks.detection.anchor_matcher import AnchorMatcher, DetectionTarget, Match, get_part_indices
from nasmith.tasks.detection.coco_metrics import Detections
from nasmith.tasks.detection.criterion import DetectionCriterion

ALPHA = 0.25
HUBER_DELTA, BOX_WEIGHT = 0.1, 50

Outputs = Sequence[tuple[Tensor, Tensor]]
"""The class logits and the box offsets of each exit."""


class _FocalLoss(torch.autograd.Function):
    """Computes the sum of p^1.5 * -log(1 - p), which is the focal loss of negatives with gamma 1.5.

    The gradient is computed in the forward pass, because autograd would make three times as many passes
    over the logits of every anchor and class.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        logits = logits.clamp(min=-40)
        p = logits.sigmoid()
        nll = logits - p.log()  # Equals softplus(logits), but is several times faster.
        weight = p.sqrt().mul_(p)
        loss = torch.dot(weight.flatten(), nll.flatten())
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward(p.add_(nll.addcmul_(nll, p, value=-1), alpha=1.5).mul_(weight))
        return loss

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return ctx.saved_tensors[0] * gradients[0]


class RetinaNetCriterion(DetectionCriterion):
    def __init__(self, context: CriterionContext, postprocessor: DetectionPostprocessor) -> None:
        super().__init__(context)
        self._postprocessor = postprocessor.to(context.device)
        self._matcher = AnchorMatcher(postprocessor.anchors)
        # On a cached backbone the images are never augmented, so each is matched to the anchors only once.
        self._cache_matches = context.recipe.backbone == "cached"
        self._matches: dict[object, Match] = {}

    def decode(self, outputs: Outputs) -> Detections:
        return self._postprocessor.forward(*outputs[-1])

    def compute_summed_loss(self, outputs: Outputs, targets: Sequence[DetectionTarget]) -> tuple[Tensor, int]:
        anchor_count = len(self._postprocessor.anchors)
        positive_parts, labels, offsets, ignored_parts = zip(*self._match_anchors(targets), strict=True)
        positives = torch.cat(positive_parts) + anchor_count * get_part_indices(positive_parts)
        ignored = torch.cat(ignored_parts) + anchor_count * get_part_indices(ignored_parts)
        target_labels, target_offsets = torch.cat(labels), torch.cat(offsets)
        losses = []
        for logits, predicted_offsets in outputs:
            # The loss treats all logits as negatives, and then subtracts the positive and ignored ones.
            logits = logits.flatten(0, 1)
            positive_logits = logits[positives, target_labels]
            negative_loss = _FocalLoss.apply(logits) - _FocalLoss.apply(positive_logits)
            if len(ignored):
                negative_loss = negative_loss - _FocalLoss.apply(logits[ignored])
            positive_offsets = predicted_offsets.flatten(0, 1)[positives]
            box_loss = functional.huber_loss(positive_offsets, target_offsets, "sum", HUBER_DELTA)
            class_loss = (1 - ALPHA) * negative_loss + ALPHA * _FocalLoss.apply(-positive_logits)
            losses.append(class_loss + BOX_WEIGHT / 4 * box_loss)
        return torch.stack(losses).mean(), len(positives)

    def _match_anchors(self, targets: Sequence[DetectionTarget]) -> list[Match]:
        """Return a match for each of `targets`, from the cache if their images were not augmented."""
        if not (self._cache_matches and all(target.image_key for target in targets)):
            return self._matcher(targets)
        if missing := [target for target in targets if target.image_key not in self._matches]:
            self._matches.update(zip((t.image_key for t in missing), self._matcher(missing), strict=True))
        return [self._matches[target.image_key] for target in targets]
