"""Profiles a module on the meta device, without allocating its weights."""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from nasmith.schemas.cost import Cost

_lock = threading.RLock()
"""The FLOP counter's hooks and some of the state of torch's modes are global to the process."""

ModuleT = TypeVar("ModuleT", bound=nn.Module)


_SHAPE_PRESERVING_FUNCTIONS = {
    *(getattr(functional, name) for name in ("batch_norm", "layer_norm", "group_norm", "hardsigmoid")),
    *(getattr(functional, name) for name in ("relu", "relu6", "hardtanh", "hardswish", "silu", "gelu")),
    *(getattr(nn.init, name) for name in ("normal_", "uniform_", "kaiming_uniform_")),
    *(getattr(Tensor, name) for name in ("normal_", "uniform_", "erfinv_")),
    *(getattr(Tensor, name) for name in ("clamp_", "sigmoid", "mul_", "add_")),
}
"""They return the shape of their first argument and count no multiply-adds."""


class _SkipShapePreservingMode(TorchFunctionMode):
    """Skips `_SHAPE_PRESERVING_FUNCTIONS` on meta tensors, whose Python kernels take milliseconds each."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _SHAPE_PRESERVING_FUNCTIONS:
            tensor = args[0] if args else kwargs.get("tensor")
            if tensor is not None and tensor.is_meta:
                return tensor
        return func(*args, **kwargs)


class LayerCost(NamedTuple):
    """One call of a module without children."""

    name: str
    macs: int
    """Includes the operations outside such modules since the previous call."""
    output_shape: tuple[int, ...]


def profile_module(build: Callable[[], ModuleT], size: tuple[int, int]) -> tuple[Cost, ModuleT]:
    """Return the cost on one image of `size` of the module that `build` returns, and that meta module."""
    layers, network = profile_layers(build, size)
    return sum_layer_costs(layers, sum(parameter.numel() for parameter in network.parameters())), network


def profile_layers(build: Callable[[], ModuleT], size: tuple[int, int]) -> tuple[list[LayerCost], ModuleT]:
    """Like `profile_module`, with the cost of each layer in order of execution."""
    layers, counter, counted_macs = list[LayerCost](), FlopCounterMode(display=False), 0

    def record_output(name: str, module: nn.Module, inputs: object, output: object) -> None:
        nonlocal counted_macs
        macs = counter.get_total_flops() // 2 - counted_macs
        layers.append(LayerCost(name, macs, tuple(output.shape) if isinstance(output, Tensor) else (0,)))
        counted_macs += macs

    with _lock, torch.device("meta"), _SkipShapePreservingMode():
        network = build().eval().requires_grad_(False)  # the counter fails on views of trainable weights
    with _lock, ExitStack() as hooks:
        for name, module in network.named_modules():
            if next(module.children(), None) is None:
                hooks.enter_context(module.register_forward_hook(partial(record_output, name)))
        with torch.no_grad(), counter, _SkipShapePreservingMode():
            network(torch.empty(1, 3, *size, device="meta"))
    if layers:
        layers[-1] = layers[-1]._replace(macs=layers[-1].macs + counter.get_total_flops() // 2 - counted_macs)
    return layers, network


def sum_layer_costs(layers: Sequence[LayerCost], params: int) -> Cost:
    activations = sum(math.prod(layer.output_shape) for layer in layers)
    return Cost(params, sum(layer.macs for layer in layers), None, activations, len(layers))
