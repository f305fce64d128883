"""The interface between a network's outputs and a task's loss and metrics."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

    from nasmith.data.dataset import Dataset
    from nasmith.schemas.resolved import ResolvedRecipe
    from nasmith.schemas.results import TestSplitResult

OutputBatches = Iterable[tuple[Any, Any]]
"""A network's outputs with their targets, batch by batch."""


class CriterionContext(NamedTuple):
    dataset: Dataset
    device: str
    recipe: ResolvedRecipe
    metric: str
    cache: dict[Hashable, Any]
    """A cache that all trials of one job on one worker share."""


class Criterion(ABC):
    @abstractmethod
    def compute_loss(self, outputs: Any, targets: Any) -> Tensor:
        """Return the scalar training loss of one batch's `outputs` and `targets`."""

    @abstractmethod
    def evaluate(self, batches: OutputBatches) -> dict[str, float]:
        """Return the task's metrics and `loss` over all `batches`."""

    @abstractmethod
    def evaluate_test(self, batches: OutputBatches, epochs: float) -> TestSplitResult:
        """Return the metrics over `batches` after `epochs` of training, with confidence interval data."""

    @abstractmethod
    def is_above_chance(self, metrics: dict[str, float]) -> bool:
        """Return whether the validation `metrics` are at least those of random guessing."""
