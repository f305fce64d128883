"""The fixed-point solvers, and the implicit neck that uses them."""

import pytest
import torch

from nasmith.errors import TrainingError
from nasmith.models.necks.fixed_point import solve_broyden, solve_implicit
from nasmith.models.necks.implicit import ImplicitNeck, PyramidTransform

MATRIX = torch.tensor([[0.5, 0.2], [-0.1, 0.3]], dtype=torch.float64)
BROYDEN_ENCODING = {"form": "pyramid", "blocks": 1, "solver": "broyden", "steps": 6, "tolerance": 0.03}


def test_solve_implicit_matches_worked_example():
    inputs, points = torch.tensor([[1.0, 2.0]], dtype=torch.float64, requires_grad=True), []
    solution = solve_implicit(
        lambda z: points.append(z) or (z + inputs) @ MATRIX.T, torch.zeros_like(inputs), 20, 1e-12
    )
    expected = [[0, 0], [0.9, 0.5], [1.989720, 0.618879], [1.977738, 0.485487]]
    torch.testing.assert_close(torch.cat(points[:4]), inputs.new_tensor(expected), atol=1e-6, rtol=0)
    solution.value.sum().backward()
    torch.testing.assert_close(
        37 * torch.cat([solution.value, inputs.grad]), inputs.new_tensor([[73, 16], [23, 33]])
    )
    assert solution.step_count < 8 and solution.residual < 1e-12


def test_solve_broyden_is_independent_of_batch():
    torch.manual_seed(0)
    weights, inputs = torch.randn(30, 30) / 6, torch.randn(4, 30) * torch.tensor([[0.1], [1], [3], [30]])

    def solve_rows(rows):
        return solve_broyden(lambda z: ((z + rows) @ weights).tanh(), torch.zeros_like(rows), 12, 0.01)

    batch_solution = solve_rows(inputs)
    assert len(set(batch_solution.step_count.tolist())) > 1
    torch.testing.assert_close(
        batch_solution.value, torch.cat([solve_rows(row).value for row in inputs.split(1)])
    )


@pytest.mark.parametrize("dense", [False, True])
def test_implicit_gradients_match_unrolled_gradients(dense):
    torch.manual_seed(0)
    links = [[s for s in range(4) if dense or abs(s - target) < 2] for target in range(4)]
    neck = ImplicitNeck((5, 6, 7), 8, False, "", 60, 1e-13, links=links, dense=dense, blocks=True).double()
    shapes = (2, 5, 11, 11), (2, 6, 6, 6), (2, 7, 3, 3)
    features = [torch.randn(shape).double().requires_grad_() for shape in shapes]
    weights, gradients = None, []
    for neck.solver in ("unroll", "broyden"):
        pyramid = next(neck.iterate_pyramids(features))
        weights = weights or [torch.randn_like(x) for x in pyramid]
        loss = sum((x * w).sum() for x, w in zip(pyramid, weights, strict=True))
        gradients.append(torch.autograd.grad(loss, [*features, *neck.parameters()]))
    torch.testing.assert_close(*gradients, atol=1e-8, rtol=1e-8)


def test_trial_reports_solver_metrics_and_fails_on_divergence(detection_job, monkeypatch):
    job = detection_job(space={"name": "ifpn"}, proxy={"epochs": 1})
    metrics = job.create_trainer_factory().fit_level(encoding := job.space.parse(BROYDEN_ENCODING), 0).metrics
    assert 2 <= metrics["solver_steps"] <= 6 and 0 < metrics["solver_residual"] < 0.5
    original_forward = PyramidTransform.forward

    def forward_chaotically(self, pyramid):
        return [(1e4 * x).sin() for x in original_forward(self, pyramid)]

    monkeypatch.setattr(PyramidTransform, "forward", forward_chaotically)
    with pytest.raises(TrainingError, match="the solver diverged"):
        job.create_trainer_factory().fit_level(encoding, 0)
