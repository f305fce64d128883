"""A classifier that averages a tower's logits over the image."""

from collections.abc import Sequence

from torch import Tensor

from nasmith.models.pyramid_network import PyramidNetwork


def pool_logits(logits: Tensor) -> Tensor:
    """Average `logits` of shape (batch, positions, classes) over the positions."""
    return logits.mean(1)


class Classifier(PyramidNetwork):
    def decode(self, outputs: Sequence[Tensor], size: Sequence[int]) -> Tensor:
        return pool_logits(*outputs)
