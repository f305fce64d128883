"""The baseline PyTorch training loop of the benchmarks: float32, a DataLoader and AdamW."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from PIL import Image
from torch import nn
from torch.utils import data
from torchvision import transforms

from nasmith.data.dataset import Dataset
from nasmith.schemas.job_spec import Recipe
from nasmith.training.trainer import get_lr_multiplier

_GPU_LOADER_OPTIONS: dict[str, Any] = {
    "num_workers": 4,
    "multiprocessing_context": "fork",
    "persistent_workers": True,
    "pin_memory": True,
}


class DecodedImages(data.Dataset[Any]):
    """Images that are already decoded, as in torchvision's CIFAR-10."""

    def __init__(self, dataset: Dataset, split: str, count: int | None, *augment: Any) -> None:
        self.images, self.labels = (
            dataset.splits[split].images[:count].copy(),
            dataset.splits[split].labels[:count],
        )
        self.transform = transforms.Compose(
            [*augment, transforms.ToTensor(), transforms.Normalize(dataset.mean, dataset.std)]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Any:
        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


def train_and_validate(
    network: nn.Module,
    dataset: Dataset,
    recipe: Recipe,
    device: str = "cpu",
    validation_steps: Collection[int] = (),
) -> Iterator[tuple[int, float]]:
    """Train `network`, and yield the step and validation accuracy at `validation_steps` and at the end."""
    flip = [transforms.RandomHorizontalFlip()] if recipe.augment.flip else []
    images = DecodedImages(dataset, "train", recipe.images, *flip)
    loader_options = _GPU_LOADER_OPTIONS if device == "cuda" else {}
    batches = data.DataLoader(images, recipe.batch_size, shuffle=True, drop_last=True, **loader_options)
    val_batches = data.DataLoader(DecodedImages(dataset, "val", recipe.val_images), recipe.batch_size)
    optimizer = torch.optim.AdamW(
        network.to(device).parameters(), recipe.lr or 0, weight_decay=recipe.weight_decay
    )
    total_steps = (epochs := int(recipe.epochs or 1)) * len(batches)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: get_lr_multiplier(recipe, step, len(batches), total_steps)
    )
    for step, (inputs, labels) in enumerate((batch for _ in range(epochs) for batch in batches), 1):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(inputs.to(device)), labels.to(device)).backward()
        optimizer.step()
        schedule.step()
        if step in validation_steps or step == total_steps:
            network.eval()
            with torch.no_grad():
                is_correct = torch.cat(
                    [network(x.to(device)).argmax(1).cpu() == targets for x, targets in val_batches]
                )
            yield step, is_correct.float().mean().item()
            network.train()
