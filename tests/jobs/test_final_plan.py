import math
import time
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

from nasmith.jobs.final_plan import plan_final_training
from nasmith.jobs.local_job import LocalJob
from nasmith.schemas.job_spec import JobSpec
from nasmith.schemas.trial import Trial
from nasmith.training import time_slices


def create_local_job(digits, **spec):
    space = {"name": "nsc", "width": 4, "repeats": 1}
    return LocalJob(JobSpec.parse({"data": str(digits), "space": space, **spec}))


def create_trainer(job):
    return job.create_trainer_factory().create_trainer(
        job.space, job.space.parse("residual"), job.spec.final, 3
    )


def test_training_in_slices_gives_the_same_weights(digits):
    job = create_local_job(digits, final={"epochs": 2})
    uninterrupted, sliced = create_trainer(job), create_trainer(job)
    uninterrupted.run()
    for step in (5, 21, None):
        sliced.run(step)
        checkpoint, sliced = safetensors.torch.save(sliced.state_dict()), create_trainer(job)
        sliced.load_state_dict(safetensors.torch.load(checkpoint))
    assert sliced.step == uninterrupted.total_steps
    torch.testing.assert_close(
        sliced.network.state_dict(), uninterrupted.network.state_dict(), atol=0, rtol=0
    )


def test_slice_stops_before_the_last_step(digits):
    trainer = create_trainer(create_local_job(digits, final={"epochs": 100_000}))
    assert not time_slices.train_slice(trainer, 0, math.inf, lambda _: None, lambda _: 0)
    assert (trainer.step, trainer.total_steps) == (2, trainer.planned_steps)


@pytest.mark.parametrize("slice_seconds", [0, 0.5, math.inf])
def test_deadline_shortens_the_schedule_for_any_slice_length(digits, slice_seconds):
    trainer = create_trainer(create_local_job(digits, final={"epochs": 100_000}))
    assert time_slices.train_slice(trainer, slice_seconds, time.monotonic(), lambda _: None, lambda _: 0)
    assert trainer.step == trainer.total_steps < trainer.planned_steps


def test_slow_first_step_does_not_end_training(digits, monkeypatch):
    trainer = create_trainer(create_local_job(digits, final={"epochs": 2}))
    clock = SimpleNamespace(monotonic=lambda: 10 * bool(trainer.step) + 0.1 * trainer.step)
    monkeypatch.setattr(time_slices, "time", clock)
    assert time_slices.train_slice(
        trainer, math.inf, 60, lambda _: None, lambda step_seconds: 20 * step_seconds
    )
    assert trainer.step == trainer.planned_steps


def plan_finalists(job, encoding):
    trial = Trial(id="a-1", job="a", number=1, state="completed", encoding=job.space.parse(encoding), key="")
    winner = job.create_trainer_factory(), trial
    return plan_final_training(job.job, [winner], 2, lambda _: None).finalists


def test_baselines_match_the_winners_cost_within_the_limit(digits):
    space = {"name": "nsc", "width": 12, "repeats": 1}
    final_settings = {"epochs": 2, "baselines": "all"}
    job = create_local_job(
        digits, space=space, limits={"params": "300k"}, max_work="2M", final=final_settings
    )
    winner, resnet, larger, *others = plan_finalists(job, "residual")
    assert [finalist.label for finalist in (resnet, larger, *others)] == [
        "resnet",
        "resnet-larger",
        "mobilenet_v2",
        "block-qnn-s",
    ]
    assert resnet.params * resnet.macs == pytest.approx(winner.params * winner.macs, rel=0.4)
    assert 250_000 < larger.params <= 300_000 and all(finalist.params <= 300_000 for finalist in others)


def test_winner_that_is_the_baseline_is_trained_once(digits):
    job = create_local_job(digits, space={"name": "handmade"}, final={"epochs": 2})
    (winner,) = plan_finalists(job, {"family": "resnet", "width": 8, "repeats": 3})
    assert winner.same_as == "resnet"
