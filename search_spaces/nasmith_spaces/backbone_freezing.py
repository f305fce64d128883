"""Freezes the first layers and the batch norm statistics of a `TruncatedBackbone`."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from nasmith.models.batch_norm_folding import fuse_conv_bn


def freeze_first_layers(network: nn.Module, layer_names: Sequence[str], size: tuple[int, int]) -> None:
    """Freeze the backbone's layers in `layer_names`, and all its statistics. `size` is the input's size.

    Statistics from a small dataset move the pretrained features, which lowers accuracy.
    """
    prefixes = tuple(f"{name}." for name in layer_names)
    for name, module in network.get_submodule("backbone").named_modules(prefix="backbone"):
        # A layer's ancestors own parameters such as a batch norm's scale or a position embedding.
        if any(prefix.startswith(f"{name}.") for prefix in prefixes):
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(False)
        if isinstance(module, nn.BatchNorm2d):
            module.train = partial(_stay_in_eval_mode, module)  # type: ignore[method-assign, assignment]
    fuse_conv_bn(network.eval(), torch.zeros(1, 3, *size))


def _stay_in_eval_mode(module: nn.Module, mode: bool = True) -> nn.Module:
    return nn.Module.train(module, False)
