"""The example plug-in, installed from outside the package, through a real master and worker."""

import os
import runpy
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch

from nasmith import plugins
from nasmith.errors import SpecError
from nasmith.export.inference import ExportedModel
from nasmith.jobs.local_job import LocalJob
from nasmith.pyramid.space import NeckSpace
from nasmith.schemas.job_spec import JobSpec
from nasmith.settings import Settings
from tests.support.in_process import run_job
from tests.support.service import ServiceProcess

PLUGIN_DIRECTORY = Path(__file__).parents[2] / "examples" / "plugin"


@pytest.fixture(scope="module")
def master(tmp_path_factory):
    """A master that finds the plug-in's entry points, as this process then does."""
    site = tmp_path_factory.mktemp("site")
    (metadata := site / "my_plugin-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: my-plugin\nVersion: 0\n")
    groups = tomllib.loads((PLUGIN_DIRECTORY / "pyproject.toml").read_text())["project"]["entry-points"]
    sections = (
        f"[{g}]\n" + "".join(f"{k} = {v}\n" for k, v in points.items()) for g, points in groups.items()
    )
    (metadata / "entry_points.txt").write_text("".join(sections))
    with pytest.MonkeyPatch.context() as patch:
        for directory in (site, PLUGIN_DIRECTORY):
            patch.syspath_prepend(directory)
            patch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
        plugins.list_installed.cache_clear()
        home = tmp_path_factory.mktemp("master")
        with ServiceProcess(home, "--master-only", "--data-root", tmp_path_factory.getbasetemp()) as service:
            yield service
    plugins.list_installed.cache_clear()


def search(master, spec):
    job = run_job(master.client, Settings(home=master.home).get_token(), {"budget": {"trials": 2}, **spec})
    assert (job.state, job.error, job.count_trials("failed")) == ("completed", None, 0)
    return job


def test_plugin_space_and_agent_search(master, digits):
    spec = {"data": str(digits), "space": "stack", "agent": "hill_climber", "proxy": {"epochs": 1}}
    assert search(master, {**spec, "final": False}).done == 2


def test_plugin_head_and_neck_space_search_train_and_export(master, scenes, tmp_path):
    directory, space = scenes
    job = search(
        master,
        {
            "data": str(directory),
            "space": {**space, "name": "top_down", "head": "center"},
            "proxy": {"epochs": 2},
            "final": {"epochs": 60, "batch_size": 4, "baselines": "none"},
        },
    )
    assert master.client.list_final_trials(job.id)[0].metrics["ap50"] > 0.3
    master.client.export(job.id, tmp_path)
    assert "import my_detector" not in (source := (tmp_path / "model.py").read_text())
    assert "from nasmith" not in source and "CenterCriterion" not in source
    images = np.random.default_rng(0).random((2, 64, 96, 3), np.float32)
    with torch.no_grad():
        model = runpy.run_path(str(tmp_path / "model.py"))["load"]()
        _, expected_scores, _ = model(torch.from_numpy(images).permute(0, 3, 1, 2))
    np.testing.assert_allclose(ExportedModel(tmp_path).run(images)[1], expected_scores, atol=1e-4)


def test_plugin_detector_without_a_neck_is_trained_for_detection(master, scenes, tmp_path):
    spec = {"data": str(scenes[0]), "space": "plain_detector", "proxy": {"epochs": 2}}
    job = search(master, {**spec, "final": {"epochs": 80, "batch_size": 4}})
    assert (job.result.metric, job.result.verdict) == ("ap", None)
    assert master.client.list_final_trials(job.id)[0].metrics["ap50"] > 0.3
    master.client.export(job.id, tmp_path)
    boxes, _, _ = ExportedModel(tmp_path).run(np.zeros((1, 64, 96, 3), np.float32))
    assert boxes.shape == (1, 20, 4)


def test_neck_space_overrides_are_used_in_trials(master, scenes, monkeypatch):
    def initialize(space, network, encoding):
        NeckSpace.initialize(space, network, encoding)
        network.is_customized = True

    monkeypatch.setattr("my_detector.TopDownSpace.initialize", initialize)
    job = LocalJob(JobSpec.parse({"data": str(scenes[0]), "space": {**scenes[1], "name": "top_down"}}))
    trainer = job.create_trainer_factory().create_trainer(job.space, {"conv3": 1}, job.spec.proxy, 0)
    assert trainer.network.is_customized


def test_head_for_another_task_is_refused(scenes):
    with pytest.raises(SpecError, match="pixel_classifier is for segmentation"):
        LocalJob(JobSpec.parse({"data": str(scenes[0]), "space": {**scenes[1], "head": "pixel_classifier"}}))
