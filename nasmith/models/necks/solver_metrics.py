"""Convergence metrics of an implicit neck's solver. Networks with other necks have none."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nasmith.errors import TrainingError
from nasmith.models.necks.fixed_point import Solution
from nasmith.models.necks.implicit import ImplicitNeck

MAX_RESIDUAL = 0.9
"""Every solve starts at a residual of 1, so a mean final residual above this counts as divergence."""
REFERENCE_SOLVER = "broyden", 40, 1e-4
"""The solver, maximum step count and tolerance that approximate the true fixed point."""


def _find_implicit_neck(network: nn.Module) -> ImplicitNeck | None:
    return next((module for module in network.modules() if isinstance(module, ImplicitNeck)), None)


def add_solver_metrics(network: nn.Module, evaluate: Callable[[], dict[str, float]]) -> dict[str, float]:
    """Return the metrics from `evaluate`, which runs `network`, with the solver's mean steps and residual.

    Raises `TrainingError` if the solver diverged.
    """
    if not (neck := _find_implicit_neck(network)):
        return evaluate()
    statistics: list[Tensor] = []
    neck.on_solve = lambda solution: statistics.append(torch.stack([solution.step_count, solution.residual]))
    try:
        metrics = evaluate()
    finally:
        neck.on_solve = None
    steps, residual = torch.cat(statistics, 1).mean(1).tolist()
    if not residual <= MAX_RESIDUAL:
        raise TrainingError(f"the solver diverged: its residual is {residual:.2g} after {steps:.3g} steps")
    return {**metrics, "solver_steps": steps, "solver_residual": residual}


@torch.no_grad()
def measure_fixed_point_distance(network: nn.Module, images: Tensor) -> dict[str, Any]:
    """Return export metadata that compares the pyramid of `network` on `images` with `REFERENCE_SOLVER`'s."""
    if not (neck := _find_implicit_neck(network)):
        return {}
    solutions: list[Solution] = []
    original_solver, neck.on_solve = (neck.solver, neck.max_steps, neck.tolerance), solutions.append
    try:
        network.eval()(images)
        neck.solver, neck.max_steps, neck.tolerance = REFERENCE_SOLVER
        network(images)
    finally:
        (neck.solver, neck.max_steps, neck.tolerance), neck.on_solve = original_solver, None
    actual, reference = solutions
    difference = (actual.value - reference.value).norm(dim=1) / reference.value.norm(dim=1)
    errors = {"residual": actual.residual, "difference": difference, "long_residual": reference.residual}
    max_errors = {name: values.max().item() for name, values in errors.items()}
    return {"unrolled": {"solver": neck.solver, "steps": neck.max_steps, **max_errors}}
