"""A head on the finest level, after EfficientDet (Tan et al., CVPR 2020). Exports include its source."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from nasmith.models.pyramid_network import PyramidNetwork, get_level_size


def reshape_logits(logits: Tensor, input_size: Sequence[int]) -> Tensor:
    """Reshape a tower's `logits` for images of `input_size` to (batch, classes, height / 4, width / 4)."""
    return torch.unflatten(logits, 1, [get_level_size(size, 2) for size in input_size]).permute(0, 3, 1, 2)


class Segmenter(PyramidNetwork):
    def decode(self, outputs: Sequence[Tensor], size: Sequence[int]) -> Tensor:
        return functional.interpolate(reshape_logits(outputs[0], size), tuple(size), mode="bilinear")
