"""A timm model with a new head. Exports include its source."""

from typing import Any

import timm
from torch import Tensor, nn


class TruncatedBackbone(nn.Module):
    """The timm model `model` without its last `cut` stages, with a "linear" or "wide" `head`.

    If `cut` is 0, it keeps the model's head. `drop` gives, by the name of a stage, how many of its last
    blocks are removed. `margin` pixels on each side of an image are ignored. `kwargs` go to
    `timm.create_model`.
    """

    def __init__(
        self,
        model: str,
        cut: int,
        head: str,
        num_classes: int,
        drop: Any = (),
        margin: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        backbone: Any = timm.create_model(model, num_classes=0 if cut else num_classes, **kwargs)
        self.backbone, self.cut, self.margin = backbone, cut, margin
        for name, count in dict(drop).items():
            stage = backbone.get_submodule(name)
            for index in range(len(stage) - count, len(stage)):
                stage[index] = nn.Identity()
        if cut:
            self.last_stage = len(stages := backbone.feature_info) - 1 - cut
            backbone.prune_intermediate_layers([self.last_stage], prune_norm=True)
            # Early stages have few channels and no activation, so expanding before pooling improves accuracy.
            channels = stages[self.last_stage]["num_chs"]
            hidden = 512 if head == "wide" else channels
            expansion = [nn.Conv2d(channels, hidden, 1, bias=False), nn.BatchNorm2d(hidden), nn.ReLU()]
            classifier = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(hidden, num_classes)]
            self.head = nn.Sequential(*(expansion if head == "wide" else []), *classifier)

    def forward(self, images: Tensor) -> Any:
        if margin := self.margin:
            images = images[:, :, margin:-margin, margin:-margin]
        if not self.cut:
            return self.backbone(images)
        # Unlike forward_features, this returns NCHW for token-based and NHWC models too.
        (x,) = self.backbone.forward_intermediates(images, indices=[self.last_stage], intermediates_only=True)
        return self.head(x)
