"""Describes a network as a list of layers with shapes, from which its cost and its module are derived."""

from __future__ import annotations

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable
from typing import TYPE_CHECKING

from nasmith.models.graph import Graph
from nasmith.models.layer_spec import Layer, LayerOp
from nasmith.schemas.cost import Cost, WidthBudget
from nasmith.space import ConfigT, Encoding, Space

if TYPE_CHECKING:
    from torch import nn

LARGE_INPUT_SIZE = 96
"""Inputs whose height and width are both at least this size are downsampled early, as for ImageNet."""
MAX_CONCAT_WIDTH_RATIO = 24
"""A concat with more channels than this multiple of the stage's width is projected back to that width.

Otherwise a block that outputs its input twice would double the channels at every repeat. A block that
consists only of convolutions never reaches this ratio."""


class Layout:
    """Each method takes layer indices, appends layers, and returns the index of its result.

    Layer 0 is the input image, of `size` (height, width).
    """

    def __init__(self, size: tuple[int, int]) -> None:
        self.layers = [Layer("input", (), 3, *size)]
        self._relu_indices: dict[int, int] = {}

    def append(
        self, op: LayerOp, *inputs: int, channels: int = 0, kernel: int = 0, stride: int = 1, groups: int = 1
    ) -> int:
        """Append one layer that applies `op` to `inputs`. `channels` defaults to that of the first input."""
        _, _, in_channels, height, width, _, _, _ = self.layers[inputs[0]]
        height, width = -(-height // stride), -(-width // stride)
        fields = op, inputs, channels or in_channels, height, width, kernel, stride, groups
        # This is the hot path of an ask request, so it bypasses the slower constructor of `Layer`.
        self.layers.append(tuple.__new__(Layer, fields))
        return len(self.layers) - 1

    def normed_conv(self, x: int, channels: int, kernel: int, stride: int = 1, groups: int = 1) -> int:
        """Append a convolution and a batch norm."""
        conv = self.append("conv", x, channels=channels, kernel=kernel, stride=stride, groups=groups)
        return self.append("norm", conv)

    def relu(self, x: int) -> int:
        """Return the ReLU of layer `x`, which all its consumers share."""
        if x not in self._relu_indices:
            self._relu_indices[x] = self.append("relu", x)
        return self._relu_indices[x]

    def cell(self, x: int, channels: int, kernel: int, stride: int = 1) -> int:
        """Append a pre-activation cell: a ReLU, a convolution and a batch norm."""
        return self.normed_conv(self.relu(x), channels, kernel, stride)

    def append_block(self, graph: Graph, x: int, width: int) -> int:
        """Append a copy of `graph` on layer `x`. All its convolutions have `width` output channels."""
        layers, node_layers = self.layers, [x]
        for op, inputs, kernel in graph.nodes[1:]:
            sources = [node_layers[i] for i in inputs]
            if op == "conv":
                y = self.cell(sources[0], width, kernel)
            elif op == "add":
                if len({layers[i].channels for i in sources}) > 1:
                    sources = [i if layers[i].channels == width else self.cell(i, width, 1) for i in sources]
                y = self.append(op, *sources)
            elif op == "concat":
                y = self.append(op, *sources, channels=sum(layers[i].channels for i in sources))
                if layers[y].channels > MAX_CONCAT_WIDTH_RATIO * width:
                    y = self.cell(y, width, 1)
            else:
                assert op in ("zero", "max_pool", "avg_pool")
                y = self.append(op, *sources, kernel=kernel)
            node_layers.append(y)
        return node_layers[graph.outputs[0]]

    def append_inverted_block(self, x: int, channels: int, expansion: int, stride: int = 1) -> int:
        """Append a MobileNetV2 block, which is residual if it keeps the shape of layer `x`."""
        in_channels = self.layers[x].channels
        hidden = in_channels * expansion
        y = self.relu(self.normed_conv(x, hidden, 1)) if expansion > 1 else x
        y = self.cell(self.normed_conv(y, hidden, 3, stride, groups=hidden), channels, 1)
        return self.append("add", x, y) if stride == 1 and in_channels == channels else y

    def classify(self, x: int, classes: int) -> None:
        """Append a ReLU, global average pooling, and a linear layer with `classes` outputs."""
        self.layers.append(Layer("mean", (self.relu(x),), self.layers[x].channels, 1, 1))
        self.append("linear", len(self.layers) - 1, channels=classes, kernel=1)

    def compute_cost(self) -> Cost:
        params = macs = activations = 0
        for op, inputs, channels, height, width, kernel, _, groups in self.layers[1:]:
            activations += channels * height * width
            if op == "norm":
                params += 2 * channels
            elif op == "conv" or op == "linear":
                weight_count = self.layers[inputs[0]].channels // groups * channels * kernel * kernel
                params += weight_count + (channels if op == "linear" else 0)
                macs += weight_count * height * width
        family = f"width {self.layers[1].channels}"  # kernel efficiency depends on the channel count
        return Cost(params, macs, None, activations, len(self.layers) - 1, family=family)


def find_fill_width(budget: WidthBudget, build: Callable[[int], Layout], step: int) -> int:
    """Return `budget.share` of the largest multiple of `step` at which `build(width)` is within `budget`."""

    def get_limit_ratio(width: int) -> float:
        return budget.get_max_limit_ratio(build(width).compute_cost())

    step_count = bisect_right(range(step, budget.widest + 1, step), 1.0, key=get_limit_ratio)
    return max(1, round(max(1, step_count) * step * budget.share))


class LayoutSpace(Space[ConfigT]):
    """Subclasses implement `sample` and `layout`, and inherit `cost`, `build` and `source`."""

    @abstractmethod
    def layout(self, encoding: Encoding) -> Layout: ...

    def cost(self, encoding: Encoding) -> Cost:
        return self.layout(encoding).compute_cost()

    def build(self, encoding: Encoding) -> nn.Module:
        from nasmith.models.layout_network import LayoutNetwork

        return LayoutNetwork(self.layout(encoding).layers)

    def source(self, encoding: Encoding) -> str:
        from nasmith.models.layout_network import generate_source

        return generate_source(self.layout(encoding).layers)


class BlockSpace(LayoutSpace[ConfigT]):
    """A space of blocks that are stacked in a fixed skeleton."""

    @abstractmethod
    def graph(self, encoding: Encoding) -> Graph: ...

    @abstractmethod
    def stack_blocks(self, block: Graph) -> Layout:
        """Return the layout of the whole network, with copies of `block` in the skeleton."""

    def layout(self, encoding: Encoding) -> Layout:
        # The canonical graph gives identical modules for encodings with equal keys.
        return self.stack_blocks(self.graph(encoding).canonicalize())

    def cost(self, encoding: Encoding) -> Cost:
        return self.stack_blocks(self.graph(encoding)).compute_cost()  # independent of the node order
