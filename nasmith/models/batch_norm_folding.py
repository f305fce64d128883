"""Faster, equivalent forward passes for frozen layers. The state dict does not change."""

from collections import Counter
from functools import cache, partial
from typing import Any

import torch
from timm.layers.norm_act import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


def fuse_conv_bn(body: nn.Module, image: Tensor) -> None:
    """Fold each batch norm of `body` into its frozen convolution, and speed up max pooling, in place.

    A forward pass on `image` finds the pairs. A pair is folded only if the batch norm is the sole consumer
    of the convolution's output.
    """
    convs_by_output_id: dict[int, tuple[nn.Conv2d, Tensor]] = {}  # the reference keeps each id unique
    norms: list[tuple[nn.BatchNorm2d, int]] = []
    call_counts = Counter[nn.Module]()

    def record_call(module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        call_counts[module] += 1
        if type(module) is nn.Conv2d and not module.weight.requires_grad:
            convs_by_output_id[id(output)] = module, output
        elif type(module) in (nn.BatchNorm2d, BatchNormAct2d) and id(inputs[0]) in convs_by_output_id:
            norms.append((module, id(inputs[0])))

    hooks = [module.register_forward_hook(record_call) for module in body.modules()]
    with torch.no_grad(), _ReadCountingMode() as mode:
        output_ids = set(map(id, body(image)))
    for hook in hooks:
        hook.remove()
    for norm, input_id in norms:
        conv = convs_by_output_id[input_id][0]
        is_used_once = mode.read_counts[input_id] == call_counts[conv] == call_counts[norm] == 1
        if is_used_once and input_id not in output_ids:
            _fold_batch_norm(conv, norm)
    for module in body.modules():
        if type(module) is nn.MaxPool2d and (module.kernel_size, module.stride, module.padding) == (3, 2, 1):
            module.forward = partial(_run_max_pool, module.forward)  # type: ignore[method-assign]


class _ReadCountingMode(TorchFunctionMode):
    """Counts, by the id of each tensor, the operations that read it and return a tensor."""

    def __init__(self) -> None:
        self.read_counts = Counter[int]()
        self._references: list[Any] = []  # prevents the reuse of ids

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            self._references.append(leaves := tree_leaves((args, kwargs)))
            self.read_counts.update(map(id, leaves))
        return result


def _fold_batch_norm(conv: Any, norm: Any) -> None:
    @cache
    def get_weights(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        norm_state = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        return [x.detach().to(dtype) for x in fuse_conv_bn_weights(conv.weight, conv.bias, *norm_state)]

    def forward(x: Tensor) -> Any:
        device_type = x.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else x.dtype
        return conv._conv_forward(x, *get_weights(x.device, dtype))

    conv.forward, norm.forward = forward, getattr(norm, "act", nn.Identity()).forward


def _run_max_pool(default_forward: Any, x: Tensor) -> Any:
    """Max pool `x` with kernel 3, stride 2 and padding 1.

    torch's CPU kernel is several times slower, because it always computes the indices of the maxima.
    """
    if x.requires_grad or x.is_cuda:
        return default_forward(x)
    for axis in (2, 3):
        odd = x[(slice(None),) * axis + (slice(1, None, 2),)]
        x = x[(slice(None),) * axis + (slice(0, None, 2),)].clone(memory_format=torch.channels_last)
        x.narrow(axis, 0, odd.shape[axis]).clamp_min_(odd)
        x.narrow(axis, 1, x.shape[axis] - 1).clamp_min_(odd.narrow(axis, 0, x.shape[axis] - 1))
    return x
