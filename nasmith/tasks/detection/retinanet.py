"""The default detection head."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from nasmith.tasks.criterion import Criterion, CriterionContext
from nasmith.tasks.head import Head, TowerSpec

if TYPE_CHECKING:
    from nasmith.models.pyramid_network import PyramidNetwork

SCALES_PER_OCTAVE = 3
PRIOR_LOGIT = -math.log(99)
"""The initial bias of the class logits, which corresponds to a probability of 0.01."""


class RetinaNetHead(Head):
    """A class tower and a box tower over anchors at every level (Lin et al., ICCV 2017)."""

    task = "detection"
    multi_level = True

    def list_towers(self) -> list[TowerSpec]:
        anchor_count = SCALES_PER_OCTAVE * len(self.box_fit.anchor_ratios)
        return [TowerSpec(self.num_classes, anchor_count, PRIOR_LOGIT), TowerSpec(4, anchor_count)]

    def get_network_class(self) -> type[PyramidNetwork]:
        from nasmith.models.heads.retinanet import Detector

        return Detector

    def get_network_arguments(self) -> dict[str, Any]:
        scales = [self.box_fit.anchor_scale * 2 ** (i / SCALES_PER_OCTAVE) for i in range(SCALES_PER_OCTAVE)]
        decoder = {
            "size": self.input_size,
            "levels": self.level_count,
            "scales": scales,
            "ratios": self.box_fit.anchor_ratios,
            "detections": self.box_fit.detections,
        }
        return {"decoder": decoder}

    def create_criterion(self, context: CriterionContext) -> Criterion:
        """Return a criterion from `context.cache`, so that trials with equal anchors share their matches."""
        from nasmith.models.heads.retinanet import DetectionPostprocessor
        from nasmith.tasks.detection.retinanet_criterion import RetinaNetCriterion

        if (key := (self, context.recipe.backbone)) not in context.cache:
            postprocessor = DetectionPostprocessor(**self.get_network_arguments()["decoder"])
            context.cache[key] = RetinaNetCriterion(context, postprocessor)
        criterion: Criterion = context.cache[key]
        return criterion
