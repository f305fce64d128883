"""A neck that runs stacked copies of a graph. Exports include its source."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torchvision.ops import drop_block2d

from nasmith.models.layers import Neck, build_conv3x3, build_projection, downsample_max, resize_nearest


class WeightedFusion(nn.Module):
    """A sum of `input_count` tensors with learned weights (Tan et al., CVPR 2020).

    `mode` normalizes the weights: "fast", "softmax", or "unbounded" for no normalization.
    """

    def __init__(self, input_count: int, mode: str):
        super().__init__()
        self.mode, self.weights = mode, nn.Parameter(torch.ones(input_count))

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        weights: Tensor = self.weights
        if self.mode == "fast":
            weights = weights.relu() / (weights.relu().sum() + 1e-4)
        elif self.mode == "softmax":
            weights = weights.softmax(0)
        first, *others = (x * weight for x, weight in zip(inputs, weights.unbind(), strict=True))
        return sum(others, first)


class GraphStack(nn.Module):
    """One copy of the graph of `neck` without `dead_nodes`. It maps a pyramid to one of the same sizes.

    `unprojected_channels` are the channel counts of the first inputs if they come directly from the
    backbone. Each edge from such an input has a separate projection.
    """

    def __init__(self, neck: "GraphNeck", unprojected_channels: Sequence[int], dead_nodes: Sequence[int]):
        super().__init__()
        self.nodes, self.outputs, self.dead_nodes = neck.nodes, neck.outputs, dead_nodes
        self.dropblock, self.overlap, width = neck.dropblock, neck.efficientdet, neck.out_channels
        self.edges, self.fusions, self.cells = nn.ModuleDict(), nn.ModuleDict(), nn.ModuleDict()
        for index, (op, inputs, _) in enumerate(self.nodes):
            if index in dead_nodes:
                continue
            for i in inputs:
                if i < len(unprojected_channels):
                    self.edges[f"{i}_{index}"] = build_projection(unprojected_channels[i], width)
            if op == "add" and neck.fusion != "sum":
                self.fusions[str(index)] = WeightedFusion(len(inputs), neck.fusion)
            elif op == "conv":
                conv = build_conv3x3(width, width, neck.separable)
                self.cells[str(index)] = nn.Sequential(neck.activation(), conv, nn.BatchNorm2d(width))

    def forward(self, pyramid: Sequence[Tensor]) -> list[Tensor]:
        values, levels = list(pyramid), [level for op, _, level in self.nodes if op == "input"]
        for index, (op, inputs, level) in enumerate(self.nodes[len(pyramid) :], len(pyramid)):
            levels.append(level if op == "resize" else levels[inputs[0]])
            level_input = pyramid[levels[-1] - levels[0]]
            edges = ((f"{i}_{index}", values[i]) for i in inputs)
            x, *others = (self.edges[name](value) if name in self.edges else value for name, value in edges)
            if index in self.dead_nodes:
                x = level_input  # a placeholder, of which only the size is used
            elif op == "resize":
                x = downsample_max(x, level - levels[inputs[0]], self.overlap)
                x = resize_nearest(x, level_input.shape[2:])
            elif op == "add":
                x = self.fusions[str(index)]([x, *others]) if self.fusions else sum(others, x)
            elif op == "gate":
                x = x.amax((2, 3), keepdim=True).sigmoid()
            elif op == "mul":
                x = x * others[0]
            else:
                x = self.cells[str(index)](x)
                block_size = 3 if min(x.shape[2:]) >= 3 else 1
                x = drop_block2d(x, self.dropblock, block_size) if self.training and self.dropblock else x
            values.append(x)
        return [values[i] for i in self.outputs]


class GraphNeck(Neck):
    """Runs `stacks` copies of a graph on feature maps with the channel counts `channels`.

    Each of `nodes` is (operation, input indices, pyramid level or kernel size). `dead_nodes` lists, for each
    stack, the nodes that no head depends on. `efficientdet` selects SiLU, overlapping max pooling, and a
    projection on each edge from the backbone.
    """

    def __init__(
        self,
        channels: Sequence[int],
        width: int,
        stacks: int,
        nodes: Sequence[tuple[str, Sequence[int], int]],
        outputs: Sequence[int],
        separable: bool,
        dropblock: float,
        fusion: str,
        efficientdet: bool,
        dead_nodes: Sequence[Sequence[int]] = (),
    ):
        super().__init__(width, len(outputs), separable, stacks)
        dead_nodes = dead_nodes or [()] * stacks
        self.nodes, self.outputs, self.dropblock = nodes, outputs, dropblock
        self.fusion, self.efficientdet = fusion, efficientdet
        self.activation = nn.SiLU if efficientdet else nn.ReLU
        self.projections = nn.ModuleList(
            nn.Identity() if efficientdet or index in dead_nodes[0] else build_projection(in_channels, width)
            for index, in_channels in enumerate(channels)
        )
        has_top = efficientdet and len(channels) < self.level_count and len(channels) not in dead_nodes[0]
        self.top = build_projection(channels[-1], width) if has_top else None  # feeds the pooled levels
        self.stacks = nn.ModuleList(
            GraphStack(self, channels if efficientdet and index == 0 else (), stack_dead_nodes)
            for index, stack_dead_nodes in enumerate(dead_nodes)
        )

    def iterate_pyramids(self, features: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        pyramid = [project(x) for project, x in zip(self.projections, features, strict=True)]
        x = pyramid[-1] if self.top is None else self.top(pyramid[-1])
        while len(pyramid) < self.level_count:
            pyramid.append(x := downsample_max(x, 1, self.efficientdet))
        for stack in self.stacks:
            pyramid = stack(pyramid)
            yield pyramid
