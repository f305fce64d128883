"""Scores a pretrained classifier by a linear model of its frozen features."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nasmith.errors import TrainingError
from nasmith.training.objectives import SupervisedObjective
from nasmith.training.trainer import Trainer
from nasmith.utils.heartbeat import Progress

RIDGE_FACTOR = 0.5
"""The ridge penalty, as a multiple of the mean squared norm of the centered features."""
LOGIT_SCALES = torch.logspace(0, 2.5, 26)


def run_linear_probe(trainer: Trainer[SupervisedObjective], progress: Progress) -> dict[str, float]:
    """Return the validation metrics of ridge regression on the inputs of the network's last linear layer.

    The predictions are scaled for the lowest validation loss, so that losses are comparable.
    """
    *_, classifier = (
        module for module in trainer.network.modules() if isinstance(module, nn.Linear | nn.Conv2d)
    )
    captured: list[Tensor] = []
    classifier.register_forward_pre_hook(lambda _, inputs: captured.append(inputs[0]))
    loaders = trainer.train_loader, trainer.get_loader("val", trainer.recipe.val_images)
    image_count, rows = 0, list[tuple[Tensor, Tensor]]()
    for loader in loaders:
        for outputs, targets in trainer.iterate_outputs(loader):
            progress((image_count := image_count + len(targets)) / sum(map(len, loaders)))
            rows.append(
                (captured[-1].float().reshape(len(targets), captured[-1].shape[1], -1).mean(2), targets)
            )
            captured.clear()
            class_count = outputs.shape[1]
    (x, val_x), (y, val_y) = (
        torch.cat(column).split(list(map(len, loaders))) for column in zip(*rows, strict=True)
    )
    if not x.isfinite().all():
        raise TrainingError("the network's features are NaN or infinite")
    scores = _fit_ridge(x.double(), y, class_count, val_x.double()).float()
    candidates = (trainer.objective.criterion.evaluate([(scores * s, val_y)]) for s in LOGIT_SCALES.tolist())
    return min(candidates, key=lambda metrics: metrics["loss"])


def _fit_ridge(features: Tensor, labels: Tensor, class_count: int, queries: Tensor) -> Tensor:
    """Return the scores of `queries` by class, from a regression of one-hot `labels` on `features`."""
    centered = features - (mean := features.mean(0))
    gram = centered.T @ centered
    gram.diagonal().add_(RIDGE_FACTOR * gram.trace() / len(features) + 1e-12)
    weights: Tensor = torch.linalg.solve(gram, centered.T @ functional.one_hot(labels, class_count).double())
    return (queries - mean) @ weights
