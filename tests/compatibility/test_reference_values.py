"""Architecture keys, checkpoint keys and seeded losses, as the released version computed them."""

import hashlib
import json
from pathlib import Path

import pytest

from nasmith.jobs.local_job import LocalJob
from nasmith.schemas.job_spec import JobSpec
from nasmith.space import make_space
from nasmith.supernet.trainer import create_supernet_trainer

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())
FBNET = {"name": "fbnetv5", "backbone_layers": 1, "stages": 1, "width": 8, "head_depth": 1}
RECIPE = {
    "epochs": 4,
    "batch_size": 4,
    "images": 12,
    "precision": "float32",
    "augment": {"flip": True, "shift": 0.1},
    "space": {},
}


@pytest.mark.parametrize("name", REFERENCE["keys"])
def test_architecture_key_is_unchanged(name):
    space = make_space(name, {"decisions": {"a": [1, 2], "b": ["x", None]}} if name == "choices" else {})
    assert space.key(space.parse(REFERENCE["keys"][name]["encoding"])) == REFERENCE["keys"][name]["key"]


@pytest.mark.parametrize("case", REFERENCE["training"])
def test_seeded_losses_and_checkpoint_keys_are_unchanged(case, digits, scenes, masked, multitask):
    detection_directory, neck = scenes
    data, space, architecture, backbone = {
        "classification": (str(digits), {"name": "nsc", "width": 4, "repeats": 1}, "residual", None),
        "detection-cached": (str(detection_directory), neck, "nas-fpn", "cached"),
        "detection-trained": (str(detection_directory), neck, "nas-fpn", "trained"),
        "segmentation-frozen": (str(masked), neck, "nas-fpn", "frozen"),
        "pyramid-classification": (
            {"path": str(multitask), "task": "classification"},
            FBNET,
            "fbnetv5-full",
            None,
        ),
        "supernet": (str(multitask), FBNET, None, None),
    }[case]
    search = {"budget": {"trials": 1}} if architecture else {"agent": {"steps": 12}}
    job = LocalJob(
        JobSpec.parse({"data": data, "space": space, "proxy": {**RECIPE, "backbone": backbone}, **search})
    )
    if architecture:
        factory = job.create_trainer_factory()
        trainer = factory.create_trainer(job.space, job.space.parse(architecture), job.spec.proxy, 0)
    else:
        trainer = create_supernet_trainer(
            {task: job.create_trainer_factory(task) for task in job.job.tasks}, 0
        )
    trainer.run(4)
    expected = REFERENCE["training"][case]
    # The tolerance allows for other CPUs' rounding.
    assert [loss for _, loss in trainer.curve] == pytest.approx(expected["losses"], rel=1e-3)
    names = " ".join(sorted(trainer.state_dict()))
    assert hashlib.sha256(names.encode()).hexdigest()[:16] == expected["checkpoint_keys"]
