"""The training loop."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from nasmith.data.loaders import Batch, BatchLoader
from nasmith.errors import TrainingError
from nasmith.schemas.job_spec import Recipe
from nasmith.schemas.resolved import ResolvedRecipe
from nasmith.training.acceleration import accelerate_model
from nasmith.training.objectives import Objective, Step
from nasmith.training.optimizers import create_optimizers
from nasmith.utils.heartbeat import Progress, ignore_progress

LoaderProvider = Callable[[str, int | None], BatchLoader]
"""Maps a split's name and an image count, or None for all images, to a loader."""
ObjectiveT = TypeVar("ObjectiveT", bound=Objective)

LOSS_READ_INTERVAL = 32
"""The number of steps between reads of the loss, each of which synchronizes with the GPU."""
WARM_UP_FRACTION = 0.15
CURVE_POINT_COUNT = 30


class Trainer(Generic[ObjectiveT]):
    """Trains one network with a recipe, in one or more calls to `run`."""

    def __init__(
        self,
        network: nn.Module,
        objective: ObjectiveT,
        get_loader: LoaderProvider,
        recipe: ResolvedRecipe,
        *,
        bf16: bool,
        seed: int,
    ) -> None:
        """Move `network` to the data's device. `bf16` is whether that device supports bfloat16."""
        self.get_loader, loader = get_loader, get_loader("train", recipe.images)
        self.network = network.to(loader.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.objective, self.train_loader, self.recipe, self._seed = objective, loader, recipe, seed
        self.batch_size, self.epoch_steps = recipe.batch_size, len(loader) // recipe.batch_size
        # The one-cycle schedule is computed from `total_steps`. If that is reduced or extended during
        # training, the learning rate still decays to zero by the last step.
        self.planned_steps = self.total_steps = max(1, round(recipe.epochs * self.epoch_steps))
        self.step = 0
        self.curve: list[tuple[float, float]] = []
        """Pairs of the epoch and the mean loss since the previous pair."""
        self._unread_losses: list[Tensor] = []
        bf16 = bf16 and recipe.precision == "auto"
        accelerate_model(
            network, lambda: next(loader.iterate_in_order(recipe.batch_size))[0], loader.device, bf16
        )
        self._batches = loader.iterate_shuffled(recipe.batch_size, recipe.augment, seed)
        self._autocast = torch.autocast(loader.device.type, torch.bfloat16, enabled=bf16)
        self._optimizers = create_optimizers(network, recipe, torch.bfloat16 if bf16 else torch.float32)
        self._peak_lrs = [(group, group["lr"]) for o in self._optimizers for group in o.param_groups]

    def run(self, end_step: int | None = None, progress: Progress = ignore_progress) -> None:
        """Train up to `end_step`, or to the end of the schedule. `progress` is called after each step."""
        end_step = min(end_step or self.total_steps, self.total_steps)
        self.network.train()
        while self.step < end_step:
            multiplier = get_lr_multiplier(self.recipe, self.step, self.epoch_steps, self.total_steps)
            for group, peak_lr in self._peak_lrs:
                group["lr"] = peak_lr * multiplier
            step = Step(self.step, self.total_steps, *next(self._batches), self._forward)
            self._unread_losses.append(self.objective.compute_gradients(self.network, step).detach())
            for optimizer in self._optimizers:
                optimizer.step()
                optimizer.zero_grad()
            self.step += 1
            if self.step % LOSS_READ_INTERVAL == 0 or self.step == end_step:
                self._update_curve()
            progress(self.step / self.total_steps)

    def iterate_outputs(
        self, loader: BatchLoader, progress: Progress = ignore_progress, exact: bool = False, **options: Any
    ) -> Iterator[Batch]:
        """Yield the network's outputs and the targets for each batch of `loader`.

        If `exact`, the network runs in float32, as an exported model does, and is called with `options`.
        """
        self.network.eval()
        for images, targets in loader.iterate_in_order(self.batch_size):
            progress(self.step / self.total_steps)
            with torch.no_grad():
                outputs = self.network(images, **options) if exact else self._forward(self.network, images)
            yield outputs, targets

    def get_rounded_curve(self) -> list[tuple[float, float]]:
        return [(float(f"{epochs:.4g}"), float(f"{loss:.4g}")) for epochs, loss in self.curve]

    def state_dict(self) -> dict[str, Tensor]:
        """Return the checkpoint for `load_state_dict`, as named tensors on the CPU."""
        tensors = {f"network.{name}": value for name, value in self.network.state_dict().items()}
        for number, optimizer in enumerate(self._optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer.{number}.{index}.{name}": value for name, value in state.items()}
        tensors |= self.objective.state_dict()
        tensors |= {"step": torch.tensor(self.step), "total_steps": torch.tensor(self.total_steps)}
        tensors["curve"] = torch.tensor(self.curve, dtype=torch.float64)
        return {name: value.cpu().contiguous() for name, value in tensors.items()}

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        weights = {}
        for name, value in tensors.items():
            prefix, _, key = name.partition(".")
            if prefix == "network":
                weights[key] = value
            elif prefix == "optimizer":
                number, index, field = key.split(".")
                optimizer = self._optimizers[int(number)]
                parameter = [p for group in optimizer.param_groups for p in group["params"]][int(index)]
                # Fused optimizers pair elements by memory offset, so the state needs the parameter's strides.
                template = parameter if value.shape == parameter.shape else value
                buffer = torch.empty_like(template, device=parameter.device)
                optimizer.state[parameter][field] = buffer.copy_(value)
        self.network.load_state_dict(weights)
        self.objective.load_state_dict(tensors)
        self.step, self.total_steps = int(tensors["step"]), int(tensors.get("total_steps", self.total_steps))
        self.curve = list(map(tuple, tensors.get("curve", torch.empty(0)).tolist()))
        self._batches = self.train_loader.iterate_shuffled(
            self.batch_size, self.recipe.augment, self._seed, self.step
        )

    def _update_curve(self) -> None:
        losses, self._unread_losses = torch.stack(self._unread_losses).tolist(), []
        if not all(map(math.isfinite, losses)):
            raise TrainingError(f"training diverged: the loss is NaN or infinite at step {self.step}")
        interval = math.ceil(self.total_steps / CURVE_POINT_COUNT)
        for step, loss in enumerate(losses, self.step - len(losses)):
            mean = self.curve.pop()[1] if step % interval and self.curve else loss
            self.curve.append(((step + 1) / self.epoch_steps, mean + (loss - mean) / (step % interval + 1)))

    def _forward(self, module: nn.Module, *inputs: Any) -> Any:
        with self._autocast:
            outputs = module(*inputs)
        return tree_map(Tensor.float, outputs)


def get_lr_multiplier(recipe: Recipe, step: int, epoch_steps: int, total_steps: int) -> float:
    """Return the learning rate at `step` as a fraction of its peak, by `recipe.schedule`."""
    if recipe.schedule == "steps":
        warm_up_factor = min(1, (step + 1) / (recipe.warm_up_steps + 1))
        return warm_up_factor * recipe.step_factor ** int(step / epoch_steps / recipe.step_epochs)
    fraction = (step + 0.5) / total_steps
    return min(fraction / WARM_UP_FRACTION, (1 - fraction) / (1 - WARM_UP_FRACTION))
