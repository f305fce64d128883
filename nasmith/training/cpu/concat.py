"""A faster concatenation of channels-last feature maps.

`torch.cat` returns strided gradients, on which other layers are many times slower, and torch copies them
element by element. NumPy copies all channels of a pixel at once.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nasmith.models.layout_network import Concat


def get_pixel_bytes(x: Tensor) -> NDArray[np.uint8]:
    """Return the bytes of `x` in NHWC order. The result is a view if the channels are contiguous."""
    pixels = x.detach().permute(0, 2, 3, 1)
    if pixels.stride(3) != 1:
        pixels = pixels.clone(memory_format=torch.contiguous_format)
    return pixels.view(torch.uint8).numpy()


def get_pixel_values(x: Tensor) -> NDArray[Any]:
    """Return a view of the channels-last `x` in NHWC order, as float32 or as bfloat16's bit patterns."""
    pixels = x.detach().permute(0, 2, 3, 1)
    return (pixels.view(torch.uint16) if x.dtype == torch.bfloat16 else pixels).numpy()


def to_channels_last(x: Tensor) -> Tensor:
    if x.is_contiguous(memory_format=torch.channels_last):
        return x
    out = torch.empty_like(x, memory_format=torch.channels_last)
    np.copyto(get_pixel_bytes(out), get_pixel_bytes(x))
    return out


class _Concat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.channel_counts = [x.shape[1] for x in inputs]
        return torch.cat(inputs, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(to_channels_last, grad.split(ctx.channel_counts, 1)))


def patch_concats(network: nn.Module) -> None:
    for module in network.modules():
        if isinstance(module, Concat):
            module.forward = _Concat.apply  # type: ignore[method-assign]
