"""The interface of a head: the layers that follow a neck, with their loss and decoding."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

if TYPE_CHECKING:
    from nasmith.models.pyramid_network import PyramidNetwork
    from nasmith.schemas.data import BoxFit
    from nasmith.tasks.criterion import Criterion, CriterionContext


class TowerSpec(NamedTuple):
    """A stack of convolutions that emits a tensor of shape (batch, positions * `anchors`, `values`)."""

    values: int
    anchors: int = 1
    bias: float = 0
    """The initial bias of its outputs."""


@dataclass(frozen=True)
class Head(ABC):
    """A head is registered under the entry point group `nasmith.heads`, and selected by `space.head`."""

    task: ClassVar[str]
    multi_level: ClassVar[bool] = False
    """True to read every level, from stride 8. False to read only the finest, which then has stride 4."""

    num_classes: int
    input_size: tuple[int, int]
    level_count: int
    """The number of pyramid levels that the head reads."""
    box_fit: BoxFit

    def list_towers(self) -> list[TowerSpec]:
        """Return the towers. The network's training output has one tensor for each."""
        return [TowerSpec(self.num_classes)]

    @abstractmethod
    def get_network_class(self) -> type[PyramidNetwork]:
        """Return the class whose `decode` gives the task's outputs. Its source goes into `model.py`."""

    def get_network_arguments(self) -> dict[str, Any]:
        """Return additional keyword arguments of that class, as Python literals."""
        return {}

    @abstractmethod
    def create_criterion(self, context: CriterionContext) -> Criterion:
        """Return the criterion, whose outputs are a list with a tuple of tower outputs for each exit."""
