"""Whole jobs on a real master, with the worker in this process."""

import json
import shutil

import numpy as np
import pytest

from nasmith.data.prepare import open_cached_dataset
from nasmith.export.inference import ExportedModel
from nasmith.settings import Settings
from tests.support.in_process import run_job
from tests.support.service import FAST_PROXY, ServiceProcess


@pytest.fixture(scope="module")
def run_on_master(tmp_path_factory):
    home = tmp_path_factory.mktemp("master")
    with ServiceProcess(home, "--master-only", "--data-root", tmp_path_factory.getbasetemp()) as service:
        token = Settings(home=home).get_token()
        yield lambda spec, **options: (service.client, run_job(service.client, token, spec, **options))


def test_trial_weights_are_delivered_if_final_training_ends_lower(run_on_master, digits, tmp_path):
    client, job = run_on_master(
        {
            "data": str(digits),
            "space": {"name": "nsc", "width": 12, "repeats": 1},
            "queue": ["residual"],
            "budget": {"trials": 1},
            "proxy": {"epochs": 6, "val_images": 30, "space": {"width": 8}},
            "final": {"epochs": 0.1, "lr": 1e-9, "baselines": "none"},
        }
    )
    search_trial, winner = client.list_trials(job.id)
    assert winner.metrics["accuracy"] > 0.3 and search_trial.id in job.result.summary
    assert (winner.space.settings["width"], winner.epochs) == (8, 6) and winner.params < search_trial.params

    client.export(job.id, tmp_path)
    metadata = json.loads((tmp_path / "metadata.json").read_text())
    assert (metadata["weights_from_trial"], metadata["params"]) == (search_trial.id, winner.params)
    test_split = open_cached_dataset(Settings.load().ensure_directory("cache"), job.data.fingerprint).splits[
        "test"
    ]
    (logits,) = ExportedModel(tmp_path).run(test_split.images.astype(np.float32) / 255)
    assert (logits.argmax(1) == test_split.labels).mean() == pytest.approx(job.result.models[0].score)


def test_result_reports_excluded_duplicates_and_the_flip_decision(run_on_master, digits, tmp_path):
    shutil.copytree(digits, tmp_path / "data" / "train")
    shutil.copytree(digits, tmp_path / "data" / "test")
    space = {"name": "nsc", "width": 4, "repeats": 1}
    client, job = run_on_master(
        {"data": str(tmp_path / "data"), "space": space, "train": "residual", "final": {"epochs": 0.1}}
    )
    client.export(job.id, tmp_path / "export")
    metadata = json.loads((tmp_path / "export" / "metadata.json").read_text())
    assert job.result.duplicates_excluded == metadata["duplicates_excluded"] == 600
    assert "duplicates of other splits: 600" in job.result.summary
    assert job.spec.final.augment.flip is False and "Horizontal flips are off" in job.data.notes[-1]


def test_changed_data_fails_the_job_after_one_trial(run_on_master, digits, tmp_path):
    data_directory = shutil.copytree(digits, tmp_path / "data")

    def change_data(trial):
        shutil.rmtree(data_directory / "3", ignore_errors=True)
        shutil.rmtree(Settings.load().ensure_directory("cache"))

    spec = {"data": str(data_directory), "budget": {"trials": 20}, "proxy": FAST_PROXY}
    _, job = run_on_master(spec, before_slice=change_data)
    assert (job.state, job.trials) == ("failed", {"failed": 1})
    assert job.error == "the data has changed since the job started"


def test_promotions_and_the_winner_continue_from_their_parents_weights(run_on_master, digits):
    client, job = run_on_master(
        {
            "data": str(digits),
            "space": {"name": "stages", "width": 8},
            "budget": {"trials": 4},
            "halving": {"levels": 2, "factor": 2},
            "proxy": {"epochs": 3},
            "final": {"epochs": 7, "baselines": "none"},
        }
    )
    trials = {trial.id: trial for trial in client.list_trials(job.id)}
    children = [trial for trial in trials.values() if trial.parent]
    assert [child.level for child in children] == [1, 1, 2]
    for child in children:
        root = trials[trials[child.parent].parent or child.parent]
        assert child.curve[0][1] < 0.9 * root.curve[0][1]
    assert [child.curve[-1][0] for child in children] == pytest.approx([3, 3, 1], abs=0.1)
    assert children[-1].epochs == pytest.approx(7, abs=0.1) or "weights_from" in children[-1].note
