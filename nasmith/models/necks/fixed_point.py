"""Solvers of z = f(z) for each row of a batch. Exports include their source."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

TensorFunction = Callable[[Tensor], Tensor]


class Solution(NamedTuple):
    """Each field has one entry per row."""

    point: Tensor
    value: Tensor
    """f(point), the solver's result."""
    step_count: Tensor
    """The number of evaluations of f."""
    residual: Tensor
    """|value - point| / |value|."""


def compute_residual(point: Tensor, value: Tensor) -> Tensor:
    return torch.div((value - point).norm(dim=1), value.norm(dim=1) + 1e-30)


def solve_unrolled(f: TensorFunction, zeros: Tensor, max_steps: int, tolerance: float = 0) -> Solution:
    """Apply `f` to `zeros` `max_steps` times, with autograd through every step. `tolerance` is unused."""
    point = value = zeros
    for _ in range(max_steps):
        point, value = value, f(value)
    residual = compute_residual(point.detach(), value.detach())
    return Solution(point, value, torch.full_like(residual, max_steps), residual)


def solve_broyden(f: TensorFunction, zeros: Tensor, max_steps: int, tolerance: float) -> Solution:
    """Find a root of f(z) - z by Broyden's method, starting at `zeros`, in at most `max_steps` steps.

    Each row stops when its residual is at most `tolerance` and returns its best point, independently of the
    other rows. The inverse Jacobian H is -I + u'v, and each step appends a row to `u` and `v`.
    """
    point, value = zeros, f(zeros)
    residual = compute_residual(point, value)
    best, update = Solution(point, value, torch.ones_like(residual), residual), value
    u = v = zeros[:, None]  # a row of zeros, because an export cannot start from an empty tensor
    for step in range(1, max_steps):
        is_active = best.residual > tolerance
        if not (zeros.is_meta or torch.compiler.is_exporting() or is_active.any()):
            break
        point = point + update
        value = f(point)
        residual = compute_residual(point, value)
        is_better = is_active & (residual < best.residual)
        best = Solution(
            torch.where(is_better[:, None], point, best.point),
            torch.where(is_better[:, None], value, best.value),
            best.step_count + is_active,
            torch.where(is_better, residual, best.residual),
        )
        if step + 1 < max_steps:
            # With g = f(z) - z, `update` is -H(previous g), so H(g - previous g) is `h_g + update`.
            h_g, v_row = multiply_low_rank(u, v, value - point), multiply_low_rank(v, u, update)
            denominator = (update * (h_g + update)).sum(1, keepdim=True)
            is_stable = denominator.abs() > 1e-8 * (update * update).sum(1, keepdim=True)
            u_row = torch.where(is_stable, -h_g / denominator, 0)
            update = -h_g - u_row * (update * h_g).sum(1, keepdim=True)
            u, v = torch.cat([u, u_row[:, None]], 1), torch.cat([v, v_row[:, None]], 1)
    return best


def multiply_low_rank(left: Tensor, right: Tensor, x: Tensor) -> Tensor:
    """Return (-I + left'right) x, in the precision of `x`."""
    is_traced = x.is_meta or torch.compiler.is_exporting()
    with nullcontext() if is_traced else torch.autocast(x.device.type, enabled=False):
        return (x[:, None] @ right.mT @ left)[:, 0] - x


class ImplicitGradient(torch.autograd.Function):
    """Replaces the gradient c of f(z) with the solution of y = J'y + c (Bai et al., 2019)."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, point: Tensor, max_steps: int, tolerance: float) -> Tensor:
        ctx.save_for_backward(value, point)
        ctx.settings = max_steps, tolerance
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (value, point), (c,) = ctx.saved_tensors, gradients

        def f(y: Tensor) -> Any:
            return torch.autograd.grad(value, point, y, retain_graph=True)[0] + c if y.any() else c

        return solve_broyden(f, torch.zeros_like(c), *ctx.settings).value, None, None, None


def solve_implicit(f: TensorFunction, zeros: Tensor, max_steps: int, tolerance: float) -> Solution:
    """Like `solve_broyden`, with implicit differentiation, which stores the activations of only one step."""
    if not torch.is_grad_enabled():
        return solve_broyden(f, zeros, max_steps, tolerance)
    with torch.no_grad():
        solution = solve_broyden(f, zeros, max_steps, tolerance)
    torch.clear_autocast_cache()  # weights that were cast under no_grad would get no gradient
    point = solution.point.detach().requires_grad_()
    return solution._replace(value=ImplicitGradient.apply(f(point), point, max_steps, tolerance))


SOLVERS = {"unroll": solve_unrolled, "broyden": solve_implicit}
