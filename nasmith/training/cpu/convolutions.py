"""Replaces the convolutions for which oneDNN is slow or incorrect.

Its depthwise backward pass is slow. It reorders the weights of a 1x1 convolution in every call, which costs
more than the product if the weights are large.

Its backward pass of a strided 1x1 convolution writes out of bounds if a channels-last input has fewer
channels than a SIMD vector. Subsampling the input first gives the same result with another kernel.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from nasmith.training.cpu.concat import get_pixel_values, to_channels_last
from nasmith.training.cpu.parallel_kernels import compute_depthwise_gradients

MAX_SIMD_WIDTH = 16
MIN_LINEAR_WEIGHTS = 2**14


class _DepthwiseConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        return functional.conv2d(x, weight, None, stride, weight.shape[2] // 2, 1, len(weight))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        taps = weight[:, 0].float().permute(1, 2, 0).contiguous().numpy(force=True)
        grad_input, grad_taps = torch.empty_like(x), np.zeros((len(x), *taps.shape), np.float32)
        arrays = get_pixel_values(x), get_pixel_values(to_channels_last(grad_output))
        compute_depthwise_gradients(*arrays, taps, ctx.stride, grad_taps, get_pixel_values(grad_input))
        return grad_input, torch.from_numpy(grad_taps.sum(0)).permute(2, 0, 1)[:, None].to(weight.dtype), None


def patch_convolutions(network: nn.Module) -> None:
    """Replace `forward` of the affected convolutions in `network`, in place."""
    for conv in network.modules():
        if type(conv) is not nn.Conv2d:
            continue
        is_1x1, is_patched = (conv.kernel_size, conv.padding) == ((1, 1), (0, 0)), "forward" in vars(conv)
        if is_1x1 and max(conv.stride) > 1 and conv.in_channels < MAX_SIMD_WIDTH:
            forward = _forward_subsampled
        elif is_patched:
            continue
        elif is_1x1 and max(*conv.stride, conv.groups) == 1 and conv.weight.numel() >= MIN_LINEAR_WEIGHTS:
            forward = _forward_linear
        elif _is_supported_depthwise(conv):
            forward = _forward_depthwise
        else:
            continue
        conv.forward = partial(forward, conv)  # type: ignore[method-assign]


def _is_supported_depthwise(conv: nn.Conv2d) -> bool:
    size, stride = conv.kernel_size[0], conv.stride[0]
    geometry = conv.weight.shape[1:], conv.stride, conv.padding, conv.dilation, conv.padding_mode
    is_supported = geometry == ((1, size, size), (stride,) * 2, (size // 2,) * 2, (1, 1), "zeros")
    return is_supported and size % 2 == 1 and conv.groups == conv.out_channels and conv.bias is None


def _forward_depthwise(conv: nn.Conv2d, x: Tensor) -> Any:
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    return _DepthwiseConv.apply(to_channels_last(x.to(dtype)), conv.weight.to(dtype), conv.stride[0])


def _forward_linear(conv: nn.Conv2d, x: Tensor) -> Tensor:
    return functional.linear(x.permute(0, 2, 3, 1), conv.weight.flatten(1), conv.bias).permute(0, 3, 1, 2)


def _forward_subsampled(conv: nn.Conv2d, x: Tensor) -> Tensor:
    subsampled = x[:, :, :: conv.stride[0], :: conv.stride[1]]
    return functional.conv2d(subsampled, conv.weight, conv.bias, groups=conv.groups)
