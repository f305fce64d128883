"""The segmentation head of a network with a neck."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nasmith.tasks.criterion import Criterion, CriterionContext
from nasmith.tasks.head import Head

if TYPE_CHECKING:
    from nasmith.models.pyramid_network import PyramidNetwork


class PixelClassifierHead(Head):
    """Computes class logits on the finest pyramid level, and upsamples them bilinearly."""

    task = "segmentation"

    def get_network_class(self) -> type[PyramidNetwork]:
        from nasmith.models.heads.segmentation import Segmenter

        return Segmenter

    def create_criterion(self, context: CriterionContext) -> Criterion:
        from nasmith.models.heads.segmentation import reshape_logits
        from nasmith.tasks.segmentation.criterion import SegmentationCriterion

        size = self.input_size
        return SegmentationCriterion(context, lambda exits: [reshape_logits(x, size) for (x,) in exits])
