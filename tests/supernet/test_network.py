"""The FBNetV5 space, its supernet and the supernet's trainer."""

from random import Random

import numpy as np
import pytest
import safetensors.torch
import torch

from nasmith.agents.moves import draw
from nasmith.errors import LimitError, SpecError
from nasmith.jobs.local_job import LocalJob
from nasmith.jobs.validation import validate_job_spec
from nasmith.models.necks.multi_path import align_feature_map
from nasmith.schemas.cost import LatencyModel, Limits
from nasmith.schemas.data import Problem
from nasmith.schemas.job_spec import JobSpec
from nasmith.space import make_space
from nasmith.supernet import trainer as trainer_module
from nasmith.supernet.network import Supernet
from nasmith.supernet.trainer import create_supernet_trainer

TASKS = ("classification", "detection", "segmentation")
TINY_SPACE = {"name": "fbnetv5", "backbone_layers": 1, "stages": 2, "width": 8, "head_depth": 1}


def create_space(task, **settings):
    return make_space("fbnetv5", {"backbone_layers": 1, "width": 8, **settings}, Problem(3, (45, 70), task))


def test_paper_backbone_matches_fbnetv3_a():
    space = make_space("fbnetv5", {"paper": True}, Problem(1000, (224, 224), "classification"))
    backbone = space.get_model_spec(space.parse("fbnetv5-full")).backbone
    assert backbone.channels == (24, 40, 120, 224)
    # FBNetV3-A has 357M multiply-adds, of which 19M are in its classifier.
    assert backbone.cost.macs == pytest.approx(357e6 - 19e6, rel=0.15)


def test_align_feature_map_pads_or_averages_channels():
    x = torch.arange(1.0, 6).view(1, 5, 1, 1)
    assert align_feature_map(x, 0, torch.empty(1, 7, 1, 1)).flatten().tolist() == [1, 2, 3, 4, 5, 0, 0]
    assert align_feature_map(x, -1, torch.empty(1, 2, 2, 2))[0, :, 1, 1].tolist() == [2, 3]


def test_subnet_output_equals_masked_supernet_output():
    torch.manual_seed(0)
    spaces, rng, images = {task: create_space(task) for task in TASKS}, Random(0), torch.randn(2, 3, 45, 70)
    full_mask = np.ones((3, 4), int)
    supernet = Supernet({task: spaces[task].get_unpruned_spec(full_mask).build_network() for task in TASKS})
    for name, parameter in supernet.stages.named_parameters():
        if name.endswith("reduce.1.weight"):  # otherwise each block is the identity
            torch.nn.init.normal_(parameter)
    supernet.eval()
    for mask in (draw(spaces["detection"], rng) for _ in range(5)):
        outputs = supernet(images, mask, TASKS)
        torch.testing.assert_close(supernet(images, torch.tensor(mask).float(), TASKS), outputs)
        for (task, space), expected in zip(spaces.items(), outputs, strict=True):
            supernet.copy_weights(task, network := space.build(mask).eval())
            torch.testing.assert_close(network(images), expected, atol=0, rtol=0)
    assert not torch.equal(*(supernet(images, [[bit] * 4] * 3, TASKS)[0][0][0] for bit in (0, 1)))


def test_select_mask_removes_least_probable_blocks_to_fit_limits():
    space, probabilities = create_space("segmentation", stages=1), np.array([[0.9, 0.6, 0.2, 0.7]])
    assert space.select_mask(probabilities, Limits(), None) == [[1, 1, 0, 1]]
    limits = Limits(params=space.cost([[1, 1, 0, 1]]).params - 1)
    assert space.select_mask(probabilities, limits, None) == [[1, 0, 0, 1]]
    with pytest.raises(LimitError, match="every block skipped"):
        space.select_mask(probabilities, Limits(params=100), None)


def test_select_measured_mask_removes_blocks_to_fit_latency_limit(monkeypatch):
    space, probabilities = create_space("segmentation", stages=1), np.array([[0.9, 0.6, 0.2, 0.7]])
    underestimate = LatencyModel(weights=(0, 1e-12, 0, 0, 0), error=0)
    monkeypatch.setattr(
        trainer_module, "measure_latency", lambda space, mask, *_: sum(mask[0])
    )  # 1 ms per block
    mask = trainer_module._select_measured_mask(space, probabilities, Limits(latency_ms=1.5), underestimate)
    assert mask == [[1, 0, 0, 0]]


@pytest.mark.parametrize("algorithm", ["single", "importance", "reinforce"])
def test_resumed_training_equals_uninterrupted_training(multitask, algorithm):
    agent = {"algorithm": algorithm, "steps": 11}
    spec = {"data": str(multitask), "space": TINY_SPACE, "agent": agent, "proxy": {"batch_size": 2}}
    job = LocalJob(JobSpec.parse(spec))
    factories = {task: job.create_trainer_factory(task) for task in job.job.tasks}
    uninterrupted, resumed = create_supernet_trainer(factories, 0), create_supernet_trainer(factories, 0)
    uninterrupted.run(9)
    resumed.load_state_dict(safetensors.torch.load(safetensors.torch.save(uninterrupted.state_dict())))
    for trainer in (uninterrupted, resumed):
        trainer.run()
    torch.testing.assert_close(
        resumed.state_dict(), uninterrupted.state_dict(), atol=0, rtol=0, equal_nan=True
    )
    assert resumed.objective.get_probabilities().done[-1] == 1
    assert (resumed.objective.masks.logits != 0).any(1).all()


def test_default_agent_depends_on_space_and_budget():
    def resolve_agent_name(**spec):
        return validate_job_spec(JobSpec.parse({"data": "x", "space": "fbnetv5", **spec})).agent.name

    assert resolve_agent_name() == "supernet"
    assert resolve_agent_name(budget={"trials": 5}) == resolve_agent_name(space="nsc") == "surrogate"
    with pytest.raises(SpecError, match=r"supernet.* fbnetv5"):
        resolve_agent_name(space="nsc", agent="supernet")
    with pytest.raises(SpecError, match="runs no trials"):
        resolve_agent_name(budget={"trials": 5}, agent="supernet")


@pytest.mark.parametrize("task", TASKS)
def test_mask_trains_as_ordinary_trial(multitask, task):
    spec = {"data": {"path": str(multitask), "task": task}, "space": TINY_SPACE, "agent": "random"}
    job = LocalJob(JobSpec.parse({**spec, "proxy": {"epochs": 1}}))
    assert job.spec.reward.metric in job.create_trainer_factory().fit_level(job.space.parse([]), 0).metrics
