"""Resizing finalists and anchoring estimates, on a machine whose latency is one ms per 1,000 pixels."""

import pytest

from nasmith.export import latency
from nasmith.export.latency_calibration import anchor_estimates
from nasmith.export.latency_fit import fit_latency_model
from nasmith.jobs import input_size
from nasmith.jobs.final_plan import plan_final_training
from nasmith.jobs.local_job import LocalJob
from nasmith.schemas.cost import Limits
from nasmith.schemas.job_spec import JobSpec
from nasmith.schemas.trial import Trial

SIZES = (32, 64, 96, 128)


def create_encoding(size, **options):
    return {"model": "test_efficientnet", "cut": 0, "size": size, "head": "own", **options}


def compute_latency(space, encoding, *_):
    return encoding["size"] ** 2 / 1000


def create_job(digits, estimate_factor, **spec):
    """Return a job with a limit of 10 ms, and estimates that are `estimate_factor` times the latencies."""
    space = {"name": "backbone", "models": ["test_efficientnet"], "sizes": SIZES, "pretrained": False}
    spec = {"budget": {"time": 600}, "limits": {"latency_ms": 10}, "max_work": "1G", **spec}
    job = LocalJob(JobSpec.parse({"data": str(digits), "space": space, "final": {"epochs": 1}, **spec}))
    costs = [job.space.cost(create_encoding(size))._replace(latency_ms=size**2 / 1000) for size in SIZES]
    model = fit_latency_model(costs).scale_estimates(estimate_factor).model_copy(update={"error": 0.05})
    job.job = job.job.model_copy(update={"latency_model": model})
    return job


@pytest.mark.parametrize(
    ("spec", "size", "expected_size"),
    [
        ({}, 32, 96),
        ({}, 128, 96),
        ({"limits": {"latency_ms": 9}}, 96, 64),
        ({"budget": {"trials": 1}}, 32, 32),
        ({"max_work": 1}, 32, 32),
    ],
)
def test_finalists_get_the_largest_size_within_the_limits(digits, monkeypatch, spec, size, expected_size):
    monkeypatch.setattr(input_size, "measure_latency", compute_latency)
    job, encoding = create_job(digits, 3, **spec), create_encoding(size, center=0.85)
    trial = Trial(id="a-1", job="a", number=1, state="completed", encoding=encoding, key="")
    plan = plan_final_training(job.job, [(job.create_trainer_factory(), trial)], 2, lambda _: None)
    winner, baseline = plan.finalists
    assert (winner.encoding, winner.parent) == (encoding | {"size": expected_size}, "a-1")
    assert baseline.encoding == create_encoding(expected_size)
    assert baseline.latency_ms == expected_size**2 / 1000
    assert winner.latency_ms == (job.spec.budget.time and baseline.latency_ms)


@pytest.mark.parametrize(("estimate_factor", "expected_factor"), [(2, 1), (0.95, 1), (0.5, 0.55)])
def test_anchor_raises_estimates_only_within_their_error(
    digits, monkeypatch, estimate_factor, expected_factor
):
    monkeypatch.setattr(latency, "measure_latency", compute_latency)
    job = create_job(digits, estimate_factor)
    model = anchor_estimates(job.job.latency_model, job.space, Limits(latency_ms=10))
    estimate_ms = model.estimate_latency(job.space.cost(create_encoding(64))).latency_ms
    assert estimate_ms == pytest.approx(expected_factor * 4.096, rel=0.02)
