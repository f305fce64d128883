"""Learns a Bernoulli distribution over masks for each task, from a callback that computes losses."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nasmith.schemas.supernet import SupernetConfig
from nasmith.utils.seeding import create_rng

LossFunction = Callable[[Tensor, list[int]], Sequence[Tensor]]
"""Runs one forward pass with a flat mask, and returns the losses of the tasks at the given indices."""

WINDOW_SIZE, MIN_WINDOW_SIZE = 50, 8
"""The number of recent losses whose mean and standard deviation normalize a loss."""
MAX_LOGIT = 4.6
"""Keeps probabilities between 0.01 and 0.99."""


def compute_importance_weights(probabilities: Tensor, mask: Tensor) -> Tensor:
    """Return the likelihood of `mask` under each task's row of `probabilities`, divided by their mean."""
    log_likelihoods = torch.where(mask > 0, probabilities, 1 - probabilities).log().sum(1)
    return len(probabilities) * log_likelihoods.softmax(0)


def estimate_reinforce_gradient(probabilities: Tensor, mask: Tensor, losses: Tensor) -> Tensor:
    """Estimate the gradient of each task's expected loss in its `probabilities`, from one shared `mask`."""
    score = torch.where(mask > 0, 1 / probabilities, -1 / (1 - probabilities))
    return (compute_importance_weights(probabilities, mask) * losses)[:, None] * score


class MaskOptimizer:
    """FBNetV5's four algorithms, which differ in whether tasks share a mask and in the gradient estimator."""

    def __init__(self, task_count: int, block_costs: Sequence[float], config: SupernetConfig, seed: int):
        self._config, self._seed = config, seed
        self._cost_fractions = torch.tensor(block_costs) / sum(block_costs)
        self.logits = torch.zeros(task_count, len(block_costs))
        self.recent_losses = torch.full((task_count, WINDOW_SIZE), torch.nan)
        tasks, shares_mask = list(range(task_count)), config.algorithm in ("importance", "reinforce")
        self._task_groups = [tasks] if shares_mask else [[task] for task in tasks]

    @property
    def probabilities(self) -> Tensor:
        return self.logits.sigmoid()

    def step(self, step_index: int, total_steps: int, compute_losses: LossFunction) -> Tensor:
        """Accumulate the network's gradients, update the logits, and return the sum of the tasks' losses."""
        config, rng = self._config, create_rng(self._seed, step_index)
        is_warmed_up = step_index >= max(MIN_WINDOW_SIZE, config.warm_up * total_steps)
        straight_through = is_warmed_up and config.algorithm != "reinforce"
        for tasks in self._task_groups:
            probabilities = self.probabilities[tasks]
            mask = torch.tensor([float(rng.random() < p) for p in rng.choice(probabilities.tolist())])
            weights = compute_importance_weights(probabilities, mask)
            task_losses = compute_losses(mask.requires_grad_(straight_through), tasks)
            terms = [weight * loss for weight, loss in zip(weights.tolist(), task_losses, strict=True)]
            mask_gradients = []
            for term in terms if straight_through else [torch.stack(terms).sum()]:
                mask.grad = None
                term.backward(retain_graph=straight_through)
                mask_gradients.append(torch.zeros_like(mask) if mask.grad is None else mask.grad)
            losses = torch.stack(list(task_losses)).detach().cpu()
            if is_warmed_up and losses.isfinite().all():
                mean = self.recent_losses[tasks].nanmean(1)
                std = (self.recent_losses[tasks] - mean[:, None]).square().nanmean(1).sqrt().clamp(min=1e-6)
                excess_cost = float(mask.detach() @ self._cost_fractions) - config.cost_share
                if straight_through:
                    penalty = config.cost_weight * (excess_cost > 0) * weights[:, None] * self._cost_fractions
                    gradient = torch.stack(mask_gradients) / std[:, None] + penalty
                else:
                    penalized_losses = (losses - mean) / std + config.cost_weight * max(0, excess_cost)
                    gradient = estimate_reinforce_gradient(probabilities, mask, penalized_losses)
                learning_rate = config.rate / ((1 - config.warm_up) * total_steps) ** 0.5
                logits = self.logits[tasks] - learning_rate * gradient * probabilities * (1 - probabilities)
                self.logits[tasks] = logits.clamp(-MAX_LOGIT, MAX_LOGIT)
            self.recent_losses[tasks, step_index % WINDOW_SIZE] = losses
        return self.recent_losses[:, step_index % WINDOW_SIZE].sum()
