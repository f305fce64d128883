"""A network of a backbone, a neck and heads. Exports include its source."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import timm
import torch
from timm.models.mobilenetv3 import MobileNetV3Features
from torch import Tensor, nn

from nasmith.models.layers import Neck, build_conv3x3, downsample_max, resize_nearest


def get_level_size(size: int, level: int) -> int:
    """Return the height or width at the pyramid `level` for an input height or width of `size`."""
    return -(-size // (1 << level))


class Backbone(nn.Module):
    """Returns the feature maps of the timm model `name` at the pyramid levels `first_level` to 5.

    A level whose stride the model lacks is resampled from the nearest one. `size` is the input's (height,
    width). `max_layers` truncates each stage of a MobileNetV3 or FBNetV3, and removes its last expansion.
    """

    def __init__(
        self, name: str, size: Sequence[int], first_level: int, max_layers: int | None = None, **kwargs: Any
    ):
        super().__init__()
        self.first_level, self.padding = first_level, (0, 0)
        if timm.get_pretrained_cfg_value(name, "fixed_input_size"):  # such models take only whole patches
            self.padding = (-size[0] % 32, -size[1] % 32)
            kwargs["img_size"] = (size[0] + self.padding[0], size[1] + self.padding[1])
        body: Any = timm.create_model(name, features_only=True, **kwargs)
        self.body: Any = body
        self.strides: list[int] = body.feature_info.reduction()
        levels = range(first_level, 6)
        self.indices = [max(0, sum(stride <= 2**level for stride in self.strides) - 1) for level in levels]
        self.channels: list[int] = [body.feature_info.channels()[index] for index in self.indices]
        if max_layers and isinstance(body, MobileNetV3Features):
            stages: Any = [stage[:max_layers] for stage in body.blocks[:-1]]  # type: ignore[index]
            body.blocks = nn.Sequential(*stages, nn.Identity())
            self.channels[-1] = stages[-1][-1].conv_pwl.out_channels
        self.freeze_batch_norm = False

    def train(self, mode: bool = True) -> "Backbone":
        return super().train(mode and not self.freeze_batch_norm)

    def forward(self, images: Tensor) -> list[Tensor]:
        (height, width), (bottom, right) = images.shape[2:], self.padding
        padded = nn.functional.pad(images, (0, right, 0, bottom)) if bottom or right else images
        features, outputs = self.body(padded), []
        is_nhwc = getattr(self.body, "output_fmt", "") == "NHWC"
        for level, index in enumerate(self.indices, self.first_level):
            x = features[index].permute(0, 3, 1, 2) if is_nhwc else features[index]
            x = downsample_max(x, level - round(math.log2(self.strides[index])))
            x = resize_nearest(x, [get_level_size(size, level) for size in padded.shape[2:]])
            outputs.append(x[..., : get_level_size(height, level), : get_level_size(width, level)])
        return outputs


class ConvTower(nn.Module):
    """A stack of `depth` convolutions that `level_count` levels share, with separate batch norms per level.

    Its output has the shape (batch, positions * anchors, values). `output_shape` is (anchors, values), and
    `bias` is the initial bias of the outputs.
    """

    def __init__(self, neck: Neck, depth: int, level_count: int, output_shape: Sequence[int], bias: float):
        super().__init__()
        width, self.level_count, self.value_count = neck.out_channels, level_count, output_shape[1]
        self.tower: Any = nn.ModuleList()
        for _ in range(depth):
            norms = [nn.BatchNorm2d(width) for _ in range(level_count)]
            self.tower.append(nn.ModuleList([build_conv3x3(width, width, neck.separable), *norms]))
        self.activation = neck.activation(inplace=True)
        self.predict = build_conv3x3(width, math.prod(output_shape), neck.separable, bias=True)
        weights, biases = self.predict[-1].parameters()
        nn.init.normal_(weights, std=0.01)
        nn.init.constant_(biases, bias)

    def forward(self, pyramid: Sequence[Tensor]) -> Tensor:
        outputs = []
        for level, x in enumerate(pyramid[: self.level_count]):
            for conv, *norms in self.tower:
                x = self.activation(norms[level](conv(x)))
            outputs.append(self.predict(x).permute(0, 2, 3, 1).flatten(1))
        return torch.unflatten(torch.cat(outputs, 1), 1, (-1, self.value_count))


class NeckWithHeads(nn.Module):
    """Everything after the backbone. `towers` holds the keyword arguments of each `ConvTower`.

    With `anytime`, every stack is an exit with separate towers. Otherwise only the last one is.
    """

    def __init__(self, neck: Neck, towers: Sequence[Mapping[str, Any]], anytime: bool):
        super().__init__()
        self.neck = neck
        self.heads: Any = nn.ModuleDict()
        for stack in range(1 if anytime else neck.stack_count, neck.stack_count + 1):
            self.heads[str(stack)] = nn.ModuleList(ConvTower(neck, **tower) for tower in towers)

    def forward(self, features: Sequence[Tensor], stacks: int | None = None) -> list[tuple[Tensor, ...]]:
        """Return the towers' outputs after `stacks` stacks, preceded in training by the earlier exits'."""
        last_exit, outputs = str(stacks or self.neck.stack_count), []
        if last_exit not in self.heads:
            raise ValueError(f"stacks is {last_exit}, but must be one of {', '.join(self.heads)}")
        for stack, pyramid in enumerate(self.neck.iterate_pyramids(features), 1):
            if str(stack) == last_exit or (self.training and str(stack) in self.heads):
                outputs.append(tuple(tower(pyramid) for tower in self.heads[str(stack)]))
            if str(stack) == last_exit:
                break
        return outputs


class PyramidNetwork(nn.Module):
    """Subclasses implement `decode`. `backbone` and `top` are the keyword arguments of those submodules."""

    def __init__(self, neck: Neck, backbone: Mapping[str, Any], top: Mapping[str, Any]):
        super().__init__()
        self.backbone, self.top = Backbone(**backbone), NeckWithHeads(neck, **top)

    def forward(self, images: Tensor, stacks: int | None = None) -> Any:
        return self.top(self.backbone(images), stacks)

    def predict(self, images: Tensor, stacks: int | None = None) -> Any:
        """Return the task's final outputs after `stacks` stacks, by default all."""
        # An exported network replaces `forward` with this method, so it cannot call `forward`.
        return self.decode(self.top(self.backbone(images), stacks)[-1], images.shape[2:])

    def decode(self, outputs: Sequence[Tensor], size: Sequence[int]) -> Any:
        """Convert the towers' `outputs` for images of `size` (height, width) to the task's final outputs."""
        raise NotImplementedError
