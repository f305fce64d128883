"""Speeds up the training of a network on its device, without changing what it computes."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from nasmith.models.layout_network import LayoutNetwork
from nasmith.training.cpu.batch_norm import patch_batch_norms
from nasmith.training.cpu.concat import patch_concats
from nasmith.training.cpu.convolutions import patch_convolutions
from nasmith.training.cpu.layers import patch_layers


def accelerate_model(
    network: nn.Module, get_batch: Callable[[], Tensor], device: torch.device, bf16: bool
) -> None:
    """Patch `network` in place for inputs like that of `get_batch`. Exports rebuild it unpatched."""
    if device.type == "cpu":
        patch_convolutions(network)
        patch_concats(network)
        patch_batch_norms(network)
        if bf16:
            patch_layers(network)
    elif isinstance(network, LayoutNetwork):
        # A small network is bound by kernel launches. A layout's are static, so a CUDA graph can replay them.
        # Capturing updates the batch norm statistics, so they are restored. Evaluation uses no CUDA graph.
        state = {name: value.clone() for name, value in network.state_dict().items()}
        with torch.autocast("cuda", torch.bfloat16, enabled=bf16, cache_enabled=False):
            torch.cuda.make_graphed_callables(network.train(), (get_batch(),))
        network.load_state_dict(state)
