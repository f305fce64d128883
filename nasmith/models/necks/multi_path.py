"""Parallel paths with optional blocks, after FBNetV5 (Wu et al., 2021). Exports include their source."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from nasmith.models.layers import Neck, build_projection, downsample_max, resize_nearest

BlockLayers = Sequence[tuple[int, bool]]
"""The expansion ratio of each layer of a block, and whether it has squeeze-and-excitation."""


class InvertedResidual(nn.Module):
    """FBNetV3's inverted residual layer, initialized to the identity."""

    def __init__(self, channels: int, expansion: int, squeeze_excite: bool):
        super().__init__()
        hidden, squeezed = channels * expansion, max(1, channels // 4)
        pointwise = nn.Conv2d(channels, hidden, 1, bias=False), nn.BatchNorm2d(hidden)
        depthwise = nn.Conv2d(hidden, hidden, 5, padding=2, groups=hidden, bias=False), nn.BatchNorm2d(hidden)
        self.expand = nn.Sequential(*pointwise, nn.Hardswish(), *depthwise, nn.Hardswish())
        gate = nn.Conv2d(hidden, squeezed, 1), nn.Hardswish(), nn.Conv2d(squeezed, hidden, 1)
        self.excite = nn.Sequential(*gate, nn.Hardsigmoid()) if squeeze_excite else None
        norm = nn.BatchNorm2d(channels)
        nn.init.zeros_(norm.weight)
        self.reduce = nn.Sequential(nn.Conv2d(hidden, channels, 1, bias=False), norm)

    def forward(self, x: Tensor) -> Any:
        y = self.expand(x)
        return x + self.reduce(y * self.excite(y.mean((2, 3), keepdim=True)) if self.excite else y)


def align_feature_map(x: Tensor, level_difference: int, target: Tensor) -> Tensor:
    """Resample `x` to the shape of `target`, which is `level_difference` levels coarser, without weights.

    Missing channels are filled with zeros, and extra channels are averaged in contiguous groups.
    """
    channels = target.shape[1]
    group_size = -(-x.shape[1] // channels)
    x = downsample_max(x, level_difference).permute(0, 2, 3, 1)
    x = functional.pad(x, (0, group_size * channels - x.shape[3]))
    x = x.unflatten(3, (channels, group_size)).mean(4) if group_size > 1 else x
    return resize_nearest(x.permute(0, 3, 1, 2), target.shape[2:])


class MaskedStages(nn.Module):
    """The blocks that `mask` enables. `mask` has a row per stage and a column per path."""

    def __init__(self, channels: Sequence[int], layers: Sequence[BlockLayers], mask: Sequence[Sequence[int]]):
        super().__init__()
        self.mask, self.blocks = mask, nn.ModuleDict()
        for stage, row in enumerate(mask):
            for path in compress(range(len(row)), row):
                modules = (InvertedResidual(channels[path], *layer) for layer in layers[path])
                self.blocks[f"{stage}_{path}"] = nn.Sequential(*modules)

    def forward(self, features: Sequence[Tensor], mask: Any = None) -> list[Tensor]:
        """Run the blocks that `mask` enables. A tensor `mask` runs all blocks, so that it gets a gradient."""
        is_differentiable, features = isinstance(mask, Tensor), list(features)
        previous_row: Sequence[Any] = [1] * len(features)
        for stage, row in enumerate(self.mask if mask is None else mask):
            outputs = list(features)
            for path, path_input in enumerate(features):
                if not (is_differentiable or row[path]):
                    continue
                x = path_input
                for source, source_input in enumerate(features):
                    if source != path and (is_differentiable or previous_row[source]):
                        aligned = align_feature_map(source_input, path - source, path_input)
                        x = x + (previous_row[source] * aligned if is_differentiable else aligned)
                x = self.blocks[f"{stage}_{path}"](x)
                outputs[path] = path_input + row[path] * (x - path_input) if is_differentiable else x
            features, previous_row = outputs, row
        return features


class MultiPathNeck(Neck):
    """Runs `MaskedStages`, to which `kwargs` go, and projects the paths from `first_path` on to `width`.

    To output `levels` levels, extra coarse paths are summed into finer ones and missing ones are pooled.
    """

    def __init__(
        self, channels: list[int], width: int, separable: bool, first_path: int, levels: int, **kwargs: Any
    ):
        super().__init__(width, levels, separable)
        self.first_path = first_path
        self.stages: nn.Module = MaskedStages(channels, **kwargs)
        self.projections = nn.ModuleList(build_projection(count, width) for count in channels[first_path:])

    def iterate_pyramids(self, features: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        paths = self.stages(features)[self.first_path :]
        pyramid = [project(x) for project, x in zip(self.projections, paths, strict=True)]
        while len(pyramid) > self.level_count:
            coarse = pyramid.pop()
            pyramid[-1] = pyramid[-1] + functional.interpolate(coarse, pyramid[-1].shape[2:], mode="bilinear")
        while len(pyramid) < self.level_count:
            pyramid.append(downsample_max(pyramid[-1], 1))
        yield pyramid
