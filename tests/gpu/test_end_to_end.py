"""Search, final training and export for every task and space: on CUDA if available, else on the CPU."""

import json
import runpy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from nasmith import plugins
from nasmith.export.inference import ExportedModel
from nasmith.settings import Settings
from tests.support.in_process import run_job
from tests.support.service import ServiceProcess

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1200)]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SUPERNET = {"backbone_layers": 1, "stages": 1, "width": 8, "head_depth": 0}
CLASSIFIERS = {
    "nsc": {"max_layers": 6, "width": 8, "repeats": 1},
    "stages": {"width": 8},
    "cell": {"width": 8, "repeats": 1},
    "handmade": {},
    "backbone": {"models": ["test_efficientnet.r160_in1k"], "sizes": [48, 64], "pretrained": False},
}
NECKS = {
    "nas_fpn": {},
    "handmade_neck": {},
    "bifpn": {"resolution": 1},
    "ifpn": {"steps": [3], "solvers": ["broyden"]},
}
CASES = [
    *(f"classification-{space}" for space in CLASSIFIERS),
    *(f"{task}-{space}" for task in ("detection", "segmentation") for space in NECKS),
    "all-fbnetv5",
]


@pytest.fixture(scope="module")
def specs(digits, scenes, masked, multitask):
    """Job specs by case."""
    detection_directory, neck_settings = scenes
    directories = {"classification": digits, "detection": detection_directory, "segmentation": masked}
    specs = {}
    for case in CASES[:-1]:
        task, space = case.split("-")
        settings = CLASSIFIERS[space] if task == "classification" else neck_settings | NECKS[space]
        specs[case] = {
            "data": str(directories[task]),
            "space": {**settings, "name": space},
            "budget": {"trials": 2},
            "limits": {"params": "300k"} if space == "handmade" else {},
            "proxy": {"epochs": 1},
            # The slices are short, so that training resumes from a checkpoint.
            "final": {"epochs": 3, "slice": 0.3},
        }
    specs["all-fbnetv5"] = {
        "data": str(multitask),
        "space": {"name": "fbnetv5", **SUPERNET},
        "agent": {"steps": 24},
        "final": {"epochs": 2, "baselines": "none"},
    }
    for case in ("classification-nsc", "detection-nas_fpn"):
        specs[case]["limits"] = {"latency_ms": 1000, "device": DEVICE}
    return specs


@pytest.fixture(scope="module")
def master(tmp_path_factory):
    home = tmp_path_factory.mktemp("master")
    with ServiceProcess(home, "--master-only", "--data-root", tmp_path_factory.getbasetemp()) as service:
        yield service


@pytest.fixture(scope="module")
def ray_jobs(tmp_path_factory, specs):
    """The client, and a future of each case's finished job. The jobs share the workers."""
    home, root = tmp_path_factory.mktemp("service"), tmp_path_factory.getbasetemp()
    environment = {"NASMITH_CPUS": "", "NASMITH_GPUS": ""}
    with (
        ServiceProcess(home, "--data-root", root, env=environment) as service,
        ThreadPoolExecutor(4) as executor,
    ):
        client = service.client
        yield client, {case: executor.submit(client.wait, client.submit(specs[case]).id) for case in CASES}


def check_job(client, job, directory):
    assert (job.state, job.error, job.hardware.device) == ("completed", None, DEVICE)
    assert [trial.error for trial in client.list_trials(job.id) if trial.state == "failed"] == []
    for outcome in (job.result, *job.result.others):
        assert all(model.latency_ms > 0 for model in outcome.models)
        client.export(job.id, export_directory := directory / outcome.task, task=outcome.task)
        metadata = json.loads((export_directory / "metadata.json").read_text())
        (delivered,) = (model for model in outcome.models if model.label == outcome.delivered)
        assert metadata["scores"]["test"][outcome.metric] == delivered.score
        exported = ExportedModel(export_directory)
        images = np.random.default_rng(0).random((2, *exported.size, 3), np.float32)
        with torch.no_grad():
            model = runpy.run_path(str(export_directory / "model.py"))["load"]()
            expected = model(torch.from_numpy(images).permute(0, 3, 1, 2))
        index = int(outcome.task == "detection")  # a detector's scores; tied boxes may swap
        expected = expected[index] if index else expected
        np.testing.assert_allclose(exported.run(images)[index], expected, atol=1e-2, rtol=1e-2)


def test_cases_cover_every_trainable_space():
    assert {case.split("-")[1] for case in CASES} == plugins.list_installed("space").keys() - {"choices"}


@pytest.mark.parametrize("case", CASES)
def test_job_without_ray(master, specs, case, tmp_path):
    job = run_job(master.client, Settings(home=master.home).get_token(), specs[case], use_gpu=True)
    check_job(master.client, job, tmp_path)


@pytest.mark.ray
@pytest.mark.parametrize("case", CASES)
def test_job_on_ray(ray_jobs, case, tmp_path):
    client, futures = ray_jobs
    check_job(client, futures[case].result(), tmp_path)
