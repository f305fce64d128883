"""The weights with which a network continues an earlier trial's training."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from nasmith.space import Encoding


class InheritedWeights(NamedTuple):
    """An earlier trial's weights. Parameters that are missing from `weights` keep their values."""

    weights: Mapping[str, Tensor]
    sample_count: float = 0
    """The number of samples that `weights` were trained on, which count toward a recipe's epochs."""

    def initialize(self, network: nn.Module, encoding: Encoding) -> None:
        state = network.state_dict()
        network.load_state_dict({name: self.weights.get(name, value) for name, value in state.items()})
