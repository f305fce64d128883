"""A batch norm that includes the activation after it, and makes a third as many passes over memory."""

import math
from collections import Counter
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nasmith.models.layout_network import LayoutNetwork
from nasmith.training.cpu import parallel_kernels as kernels
from nasmith.training.cpu.concat import get_pixel_values, to_channels_last

MIN_VALUES = 2**15
"""For a smaller feature map, the call overhead exceeds the saving."""
MIN_ROW_LENGTH = 256
"""Pixels are joined into rows of at least this many values, so that the inner loops are vectorized."""
GATES: dict[type[nn.Module], tuple[np.float32, np.float32]] = {
    nn.Identity: (np.float32(0), np.float32(1)),
    nn.ReLU: (np.float32(1e30), np.float32(0)),
    nn.Hardswish: (np.float32(1 / 6), np.float32(1 / 2)),
}
"""The slope and the intercept with which the kernels compute each activation."""


@lru_cache(256)
def _get_row_pixel_count(pixel_count: int, channel_count: int) -> int:
    counts = range(math.ceil(MIN_ROW_LENGTH / channel_count), pixel_count)
    return next((count for count in counts if pixel_count % count == 0), pixel_count)


def _to_rows(x: Tensor) -> Any:
    image_count, channel_count, height, width = x.shape
    length = channel_count * _get_row_pixel_count(height * width, channel_count)
    return get_pixel_values(x).reshape(image_count, -1, length)


def _tile(rows: Any, *channel_values: Any) -> Any:
    return np.tile(np.array(channel_values, np.float32), rows.shape[2] // len(channel_values[0]))


def _compute_means(kernel: Any, x: Tensor, *arguments: Any) -> Any:
    """Return the per-channel means of the two quantities that `kernel` sums over `x`."""
    sums = np.zeros((len(x), 2, (rows := _to_rows(x)).shape[2]), np.float32)
    kernel(rows, *arguments, sums)
    return sums.sum(0).reshape(2, -1, x.shape[1]).sum(1, np.float64) * (x.shape[1] / x.numel())


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any, gate: Any) -> Tensor:
        mean, variance = running_statistics = norm.running_mean.numpy(), norm.running_var.numpy()
        rows, out = _to_rows(x), torch.empty_like(x)
        if norm.training:
            center = x[0, :, 0, 0].float().numpy(force=True)  # avoids cancellation if the mean is large
            offset, square = _compute_means(kernels.sum_moments, x, _tile(rows, center)[0])
            mean, variance, count = center + offset, np.maximum(square - offset**2, 0), x.numel() / len(mean)
            for running, new in zip(running_statistics, (mean, variance * count / (count - 1)), strict=True):
                running += norm.momentum * (new - running)
            norm.num_batches_tracked += 1
        ctx.save_for_backward(x)
        ctx.is_training = norm.training
        ctx.mean, ctx.inverse_std, ctx.gate = mean, (variance + norm.eps) ** -0.5, gate
        ctx.scale = weight.numpy(force=True) * ctx.inverse_std
        ctx.offset = bias.numpy(force=True) - mean * ctx.scale
        kernels.normalize(rows, _tile(rows, ctx.scale, ctx.offset), *gate, _to_rows(out))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x,), grad_rows, scale = ctx.saved_tensors, _to_rows(to_channels_last(grad)), ctx.scale
        tile, out = partial(_tile, grad_rows, scale, ctx.offset), torch.empty_like(x)
        mean, covariance = _compute_means(
            kernels.sum_gradient_moments, x, grad_rows, tile(ctx.mean), *ctx.gate
        )
        slope = -scale * covariance * ctx.inverse_std**2
        # Frozen statistics do not depend on the input, and so add nothing to its gradient.
        coefficients = tile(slope * ctx.is_training, (-scale * mean - slope * ctx.mean) * ctx.is_training)
        kernels.compute_input_gradient(_to_rows(x), grad_rows, coefficients, *ctx.gate, _to_rows(out))
        sums = np.array([covariance * ctx.inverse_std, mean], np.float32) * (x.numel() // len(mean))
        return out, *torch.from_numpy(sums), None, None


def patch_batch_norms(network: nn.Module) -> None:
    """Patch the batch norms of `network` in place, including timm's, which contain their activation."""
    activations = _absorb_relus(network) if isinstance(network, LayoutNetwork) else {}
    for module in network.modules():
        function = getattr(module.forward, "__func__", None)
        if function is nn.BatchNorm2d.forward:
            activation = activations.get(module) or nn.Identity()
        elif (
            getattr(function, "__qualname__", "") == "BatchNormAct2d.forward"
            and type(module.drop) is nn.Identity
        ):
            activation = module.get_submodule("act")
        else:
            continue
        module.forward = partial(_forward, module, activation)


def _absorb_relus(network: LayoutNetwork) -> dict[nn.Module, nn.Module]:
    """Disable each ReLU that is the only consumer of a batch norm, and return a ReLU for each such norm."""
    layers = [network, *network.children()]  # index 0 stands for the input
    consumer_counts = Counter(source for sources in network.inputs for source in sources)
    activations: dict[nn.Module, nn.Module] = {}
    for layer, (source, *_) in zip(layers[1:], network.inputs, strict=True):
        if type(layer) is nn.ReLU and type(layers[source]) is nn.BatchNorm2d and consumer_counts[source] == 1:
            activations[layers[source]], layer.forward = nn.ReLU(), nn.Identity().forward  # type: ignore[method-assign]
    return activations


def _forward(norm: Any, activation: nn.Module, x: Tensor) -> Any:
    is_supported = (
        x.dtype in (torch.float32, torch.bfloat16)
        and x.is_contiguous(memory_format=torch.channels_last)
        and x.numel() >= MIN_VALUES
        and min(x.shape[2:]) > 1
        and norm.affine
        and norm.track_running_stats
        and norm.momentum is not None
        and norm.weight.dtype == torch.float32
    )
    if not is_supported:
        return activation(nn.BatchNorm2d.forward(norm, x))
    if gate := GATES.get(type(activation)):
        return _BatchNorm.apply(x, norm.weight, norm.bias, norm, gate)
    return activation(_BatchNorm.apply(x, norm.weight, norm.bias, norm, GATES[nn.Identity]))
