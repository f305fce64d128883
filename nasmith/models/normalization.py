"""The wrapper that puts input normalization inside an exported model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class NormalizedModel(nn.Module):
    """Normalizes RGB images with values from 0 to 1 by `mean` and `std`, and runs `network` on them."""

    def __init__(self, network: nn.Module, mean: Sequence[float] | None, std: Sequence[float] | None) -> None:
        super().__init__()
        self.network = network
        self.mean = nn.Buffer(torch.tensor(mean).view(3, 1, 1))
        self.std = nn.Buffer(torch.tensor(std).view(3, 1, 1))

    def forward(self, images: Tensor, stacks: int | None = None) -> Any:
        """Run the network on `images`. An anytime network exits after `stacks` stacks."""
        images = (images - self.mean) / self.std
        return self.network(images, stacks) if stacks else self.network(images)
