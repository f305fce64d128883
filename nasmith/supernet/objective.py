"""The objective that trains a supernet's weights and each task's mask distribution together."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nasmith.schemas.trial import Probabilities
from nasmith.supernet.mask_optimizer import MaskOptimizer
from nasmith.tasks.criterion import Criterion
from nasmith.training.objectives import Objective, Step

SNAPSHOT_COUNT = 50


class SupernetObjective(Objective):
    """Expects a `ModuleList` as its network, with one supernet for all tasks or one for each task.

    `criteria` are by task name. `mask_shape` is (stages, paths).
    """

    def __init__(self, criteria: Mapping[str, Criterion], masks: MaskOptimizer, mask_shape: tuple[int, int]):
        self._criteria, self.masks, self._mask_shape = criteria, masks, mask_shape
        self.history = torch.empty(0, 1 + masks.logits.numel())
        """One row per snapshot: the fraction of completed steps, followed by the probabilities."""

    def compute_gradients(self, network: Any, step: Step) -> Tensor:
        def compute_losses(mask: Tensor, indices: list[int]) -> list[Tensor]:
            mask, tasks = mask.view(self._mask_shape), [list(self._criteria)[index] for index in indices]
            rows = mask.to(step.inputs.device) if mask.requires_grad else mask.tolist()
            outputs = step.forward(network[indices[0] % len(network)], step.inputs, rows, tasks)
            return [
                self._criteria[task].compute_loss(output, step.targets[index])
                for index, task, output in zip(indices, tasks, outputs, strict=True)
            ]

        loss = self.masks.step(step.number, step.total_steps, compute_losses)
        if (fraction := (step.number + 1) / step.total_steps) * SNAPSHOT_COUNT >= len(self.history):
            row = torch.cat([torch.tensor([fraction]), self.masks.probabilities.flatten()])
            self.history = torch.cat([self.history, row[None]])
        return loss

    def get_probabilities(self) -> Probabilities:
        """Return the snapshots of each task's block probabilities."""
        rows = self.history.double().round(decimals=3)
        by_task = rows[:, 1:].unflatten(1, (-1, *self._mask_shape)).unbind(1)
        tasks = {task: values.tolist() for task, values in zip(self._criteria, by_task, strict=True)}
        return Probabilities(done=rows[:, 0].tolist(), tasks=tasks)

    def state_dict(self) -> dict[str, Tensor]:
        tensors = {"logits": self.masks.logits, "recent": self.masks.recent_losses, "history": self.history}
        return {name: tensor.clone() for name, tensor in tensors.items()}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        self.masks.logits, self.masks.recent_losses = tensors["logits"].clone(), tensors["recent"].clone()
        self.history = tensors["history"]
