"""ReLU and pooling layers that run on the Numba kernels.

On channels-last bfloat16 feature maps, torch's implementations are several times slower.
Each of these costs about as much as a copy.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nasmith.training.cpu import kernels
from nasmith.training.cpu.batch_norm import MIN_VALUES
from nasmith.training.cpu.concat import get_pixel_values, to_channels_last
from nasmith.training.cpu.kernels import Bits, Floats


def _to_bits(x: Tensor) -> Bits:
    return get_pixel_values(to_channels_last(x)).reshape(x.shape[0], x.shape[2], -1)


def _run_kernel(kernel: Callable[..., None], shape: tuple[int, ...], *inputs: Any) -> Tensor:
    """Call `kernel` on `inputs`, and return its output as a new tensor of `shape`."""
    out = torch.empty(shape, dtype=torch.bfloat16, memory_format=torch.channels_last)
    kernel(*inputs, _to_bits(out))
    return out


class _Relu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(y := _run_kernel(kernels.mask_nonpositive, x.shape, bits := _to_bits(x), bits))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _run_kernel(kernels.mask_nonpositive, grad.shape, _to_bits(grad), _to_bits(*ctx.saved_tensors))


class _MaxPool3x3(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.argmax = np.empty((2, *(bits := _to_bits(x)).shape), np.uint8)
        return _run_kernel(kernels.max_pool_3x3, x.shape, bits, x.shape[1], ctx.argmax)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _run_kernel(kernels.max_unpool_3x3, grad.shape, _to_bits(grad), grad.shape[1], ctx.argmax)


class _MaxPool2x2(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        batch_size, channel_count, height, width = ctx.shape = x.shape
        ctx.argmax = np.empty((batch_size, height // 2, width // 2 * channel_count), np.uint8)
        shape = batch_size, channel_count, height // 2, width // 2
        return _run_kernel(kernels.max_pool_2x2, shape, _to_bits(x), channel_count, ctx.argmax)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _run_kernel(kernels.max_unpool_2x2, ctx.shape, _to_bits(grad), ctx.shape[1], ctx.argmax)


class _AvgPool3x3(torch.autograd.Function):
    """Sums each window and divides by its size. The backward pass divides first and then sums."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _apply_box_filter(x, divide_first=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _apply_box_filter(grad, divide_first=True)


def _apply_box_filter(x: Tensor, divide_first: bool) -> Tensor:
    _, channel_count, height, width = x.shape
    weights = _get_box_weights(width, channel_count, divide_first), _get_box_weights(height, 1, divide_first)
    return _run_kernel(kernels.sum_windows_3x3, x.shape, _to_bits(x), channel_count, *weights)


@lru_cache(64)
def _get_box_weights(size: int, channel_count: int, divide_first: bool) -> Floats:
    factors = np.repeat(1 / np.array([2, *[3] * (size - 2), 2]), channel_count)
    return np.array([factors, factors**0] if divide_first else [factors**0, factors], np.float32)


def patch_layers(network: nn.Module) -> None:
    """Patch the layers of `network` that use torch's `forward`. An override, as in timm, may do more."""
    methods = [layer_class.forward for layer_class in (nn.ReLU, nn.MaxPool2d, nn.AvgPool2d)]
    for module in network.modules():
        if getattr(module.forward, "__func__", None) in methods:
            module.forward = partial(_forward, module)


def _forward(module: nn.Module, x: Tensor) -> Any:
    is_supported = x.dtype == torch.bfloat16 and x.is_contiguous(memory_format=torch.channels_last)
    match module if is_supported and x.numel() >= MIN_VALUES and min(x.shape[2:]) > 1 else None:
        case nn.ReLU(inplace=False):
            return _Relu.apply(x)
        case nn.MaxPool2d(kernel_size=3, stride=1, padding=1, dilation=1, return_indices=False):
            return _MaxPool3x3.apply(x)
        case nn.MaxPool2d(kernel_size=2, stride=2, padding=0, dilation=1, return_indices=False):
            if x.shape[2] % 2 == x.shape[3] % 2 == 0:
                return _MaxPool2x2.apply(x)
        case nn.AvgPool2d(kernel_size=3, stride=1, padding=1, count_include_pad=False, divisor_override=None):
            return _AvgPool3x3.apply(x)
    return type(module).forward(module, x)
