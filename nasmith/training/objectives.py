"""Training objectives, which compute the loss and the gradients of a step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from nasmith.tasks.criterion import Criterion


class Step(NamedTuple):
    number: int
    total_steps: int
    inputs: Any
    targets: Any
    forward: Callable[..., Any]
    """Calls a module on its arguments in the recipe's precision, and returns float32 outputs."""


class Objective(ABC):
    @abstractmethod
    def compute_gradients(self, network: nn.Module, step: Step) -> Tensor:
        """Run the forward and backward passes of `step` on `network`, and return the scalar loss."""

    def state_dict(self) -> dict[str, Tensor]:
        """Return the objective's state, which is stored in the trainer's checkpoint."""
        return {}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:  # noqa: B027
        """Restore the state from the checkpoint's `tensors`."""


class SupervisedObjective(Objective):
    def __init__(self, criterion: Criterion) -> None:
        self.criterion = criterion

    def compute_gradients(self, network: nn.Module, step: Step) -> Tensor:
        loss = self.criterion.compute_loss(step.forward(network, step.inputs), step.targets)
        loss.backward()
        return loss
