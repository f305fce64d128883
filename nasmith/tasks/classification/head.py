"""The classification head of a network with a neck."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nasmith.tasks.criterion import Criterion, CriterionContext
from nasmith.tasks.head import Head

if TYPE_CHECKING:
    from nasmith.models.pyramid_network import PyramidNetwork


class MeanPoolHead(Head):
    """Computes class logits at each position, and averages them over the image."""

    task = "classification"

    def get_network_class(self) -> type[PyramidNetwork]:
        from nasmith.models.heads.classification import Classifier

        return Classifier

    def create_criterion(self, context: CriterionContext) -> Criterion:
        from nasmith.models.heads.classification import pool_logits
        from nasmith.tasks.classification.criterion import ClassificationCriterion

        return ClassificationCriterion(context, lambda outputs: pool_logits(*outputs[-1]))
