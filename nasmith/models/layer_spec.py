"""One layer of a layout, as plain data."""

from typing import Literal, NamedTuple

LayerOp = Literal[
    "input", "zero", "relu", "conv", "norm", "max_pool", "avg_pool", "add", "concat", "mean", "linear"
]


class Layer(NamedTuple):
    """An operation on the layers at the indices `inputs`, with the shape of its output."""

    op: LayerOp
    inputs: tuple[int, ...]
    channels: int
    height: int
    width: int
    kernel: int = 0
    stride: int = 1
    groups: int = 1
