"""The optimizer of each task's mask distribution, on synthetic losses."""

from itertools import product

import pytest
import torch

from nasmith.schemas.supernet import SupernetConfig
from nasmith.supernet.mask_optimizer import (
    MaskOptimizer,
    compute_importance_weights,
    estimate_reinforce_gradient,
)

PROBABILITIES = torch.tensor([[0.8, 0.3], [0.4, 0.5]])


def test_reinforce_gradient_is_unbiased():
    weights = compute_importance_weights(PROBABILITIES, torch.tensor([1.0, 0]))
    assert weights.tolist() == pytest.approx([1.473684, 0.526316])
    mean = 0
    for a, b in product((0, 1), repeat=2):
        mask = torch.tensor([a, b])
        likelihood = torch.where(mask > 0, PROBABILITIES, 1 - PROBABILITIES).prod(1).mean()
        loss = torch.tensor(1.0 + 2 * a - b + 3 * a * b)
        mean += likelihood * estimate_reinforce_gradient(PROBABILITIES, mask, loss)
    torch.testing.assert_close(mean, torch.tensor([[2.9, 1.4], [3.5, 0.2]]))


def optimize_masks(algorithm, gains, step_count=600, costs=None, **settings):
    """Return the final probabilities and the last step's pass counts.

    A task's loss is noise minus the sum of its `gains` over the enabled blocks.
    """
    torch.manual_seed(0)
    weight, pass_counts = torch.ones((), requires_grad=True), {"forward": 0, "backward": 0}
    config = SupernetConfig(algorithm=algorithm, **{"cost_weight": 0, "warm_up": 0.1, **settings})
    optimizer = MaskOptimizer(len(gains), costs or [1] * gains.shape[1], config, seed=0)

    def compute_losses(mask, tasks):
        pass_counts["forward"] += 1
        features = weight * mask
        features.register_hook(lambda _: pass_counts.update(backward=pass_counts["backward"] + 1))
        return [0.5 * torch.randn(()) - gains[task] @ features for task in tasks]

    for step in range(step_count):
        pass_counts.update(forward=0, backward=0)
        optimizer.step(step, step_count, compute_losses)
    return optimizer.probabilities, pass_counts


@pytest.mark.parametrize(
    ("algorithm", "forward", "backward"),
    [("single", 3, 3), ("shared", 3, 3), ("importance", 1, 3), ("reinforce", 1, 1)],
)
def test_algorithm_finds_optimal_mask_of_each_task(algorithm, forward, backward):
    optimal_masks = torch.rand(3, 12, generator=torch.Generator().manual_seed(1)) < 0.5
    assert len(optimal_masks.unique(dim=0)) == 3
    step_count = 2000 if algorithm == "reinforce" else 300
    probabilities, pass_counts = optimize_masks(algorithm, 2.0 * optimal_masks - 1, step_count)
    assert torch.equal(probabilities > 0.5, optimal_masks)
    assert pass_counts == {"forward": forward, "backward": backward}


@pytest.mark.parametrize("algorithm", ["shared", "reinforce"])
def test_cost_penalty_disables_expensive_block(algorithm):
    for cost_weight, expected in (0, [True] * 4), (8, [True, True, True, False]):
        probabilities, _ = optimize_masks(
            algorithm, torch.ones(1, 4), costs=[1, 1, 1, 9], cost_weight=cost_weight
        )
        assert (probabilities > 0.5).tolist() == [expected]


def test_probabilities_are_constant_during_warm_up():
    optimizer = MaskOptimizer(1, [1, 1], SupernetConfig(warm_up=0.5), 0)
    weight = torch.ones((), requires_grad=True)
    for step in range(21):
        assert (optimizer.probabilities == 0.5).all()
        optimizer.step(step, 40, lambda mask, _, step=step: [weight * mask.sum() + step])
    assert (optimizer.probabilities != 0.5).all()
