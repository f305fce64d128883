"""The module that runs a layout, and a generator of equivalent source code."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nasmith.models.layer_spec import Layer


class Zero(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * 0


class Add(nn.Module):
    def forward(self, first: Tensor, *others: Tensor) -> Tensor:
        return sum(others, first)


class Concat(nn.Module):
    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.cat(inputs, 1)


class Mean(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        # The gradient of a sum is a broadcast view. That of a mean is materialized, in NCHW format.
        return x.sum((2, 3)) / (x.shape[2] * x.shape[3]) if self.training else x.mean((2, 3))


_FUNCTIONAL_OPS: dict[str, tuple[type[nn.Module], str]] = {
    "relu": (nn.ReLU, "torch.relu({})"),
    "zero": (Zero, "{} * 0"),
    "add": (Add, "{}"),
    "concat": (Concat, "torch.cat([{}], 1)"),
    "mean": (Mean, "{}.mean((2, 3))"),
}
"""The module class and the expression template of each operation that has no arguments."""


def _get_constructor(layer: Layer, layers: Sequence[Layer]) -> tuple[Any, tuple[int, ...], dict[str, Any]]:
    """Return the module class of `layer`, one of `layers`, with its positional and keyword arguments."""
    in_channels = layers[layer.inputs[0]].channels
    window = {"stride": layer.stride, "padding": (layer.kernel - 1) // 2}
    match layer.op:
        case "conv":
            groups = {"groups": layer.groups} if layer.groups > 1 else {}
            return nn.Conv2d, (in_channels, layer.channels, layer.kernel), {**window, **groups, "bias": False}
        case "norm":
            return nn.BatchNorm2d, (layer.channels,), {}
        case "max_pool":
            return nn.MaxPool2d, (layer.kernel,), {**window, "ceil_mode": True}
        case "avg_pool":
            return nn.AvgPool2d, (layer.kernel,), {**window, "ceil_mode": True, "count_include_pad": False}
        case "linear":
            return nn.Linear, (in_channels, layer.channels), {}
    return _FUNCTIONAL_OPS[layer.op][0], (), {}


def _name_layers(layers: Sequence[Layer]) -> dict[str, Layer]:
    """Return all `layers` but the input, in order, by attribute name: conv1, norm1, conv2 and so on."""
    op_counts, named_layers = Counter[str](), {}
    for layer in layers[1:]:
        op_counts[layer.op] += 1
        named_layers[f"{layer.op}{op_counts[layer.op]}"] = layer
    return named_layers


class LayoutNetwork(nn.Module):
    """Runs `layers` in order, and frees each activation after its last consumer."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__()
        for name, layer in _name_layers(layers).items():
            module_class, args, kwargs = _get_constructor(layer, layers)
            self.add_module(name, module := module_class(*args, **kwargs))
            if layer.op == "conv":
                nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
        self.inputs = [layer.inputs for layer in layers[1:]]
        self.last_consumers = {source: index for index, layer in enumerate(layers) for source in layer.inputs}

    def forward(self, images: Tensor) -> Tensor:
        values = {0: images}
        for index, (layer, inputs) in enumerate(zip(self.children(), self.inputs, strict=True), 1):
            values[index] = layer(*(values[i] for i in inputs))
            for i in inputs:
                if self.last_consumers[i] == index:
                    values.pop(i, None)
        return values[len(self.inputs)]


def generate_source(layers: Sequence[Layer]) -> str:
    """Return source that defines `Network()` for `layers`, with the state dict keys of the module above.

    A ReLU, convolution or mean with one consumer is inlined into that consumer's expression.
    """
    consumer_counts = Counter(i for layer in layers for i in layer.inputs)
    init_lines, forward_lines, expressions = ["super().__init__()"], list[str](), ["images"]
    for index, (name, layer) in enumerate(_name_layers(layers).items(), 1):
        operands = (" + " if layer.op == "add" else ", ").join(expressions[i] for i in layer.inputs)
        if layer.op in _FUNCTIONAL_OPS:
            call = _FUNCTIONAL_OPS[layer.op][1].format(operands)
        else:
            module_class, args, kwargs = _get_constructor(layer, layers)
            arguments = ", ".join([*map(str, args), *(f"{key}={value}" for key, value in kwargs.items())])
            init_lines.append(f"self.{name} = nn.{module_class.__name__}({arguments})")
            call = f"self.{name}({operands})"
        if consumer_counts[index] == 1 and layer.op in ("relu", "conv", "mean"):
            expressions.append(call)
        else:
            expressions.append(variable := f"x{len(forward_lines) + 1}")
            forward_lines.append(f"{variable} = {call}" if consumer_counts[index] else f"return {call}")
    init_method = "\n        ".join(["def __init__(self):", *init_lines])
    forward_method = "\n        ".join(["def forward(self, images):", *forward_lines])
    return f"class Network(nn.Module):\n    {init_method}\n\n    {forward_method}\n"
