"""End-to-end tests of one `nasmith serve` with real Ray workers."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx
import pytest

from nasmith.client.transport import ApiError
from nasmith.export.inference import ExportedModel, predict_files
from tests.conftest import require_dependency
from tests.support.browser import CHROMIUM, open_browser
from tests.support.service import (
    ENDLESS_PROXY,
    FAST_PROXY,
    FAST_SEARCH_OPTIONS,
    SEARCH_ONLY,
    ServiceProcess,
    run_cli,
    wait_until,
)

pytestmark = pytest.mark.ray
README = Path(__file__).parents[2] / "README.md"


@pytest.fixture(scope="module")
def service(tmp_path_factory, digits):
    root = tmp_path_factory.mktemp("root")
    for name in ("digits", "cifar10"):
        shutil.copytree(digits, root / name)
    with ServiceProcess(tmp_path_factory.mktemp("home"), "--data-root", root) as service:
        service.root, service.banner = root, service.read_banner()
        yield service


def submit_job(service, trials=2, **spec):
    job = {
        "data": "digits",
        "space": {"name": "nsc", "max_layers": 6},
        "proxy": FAST_PROXY,
        **SEARCH_ONLY,
        **spec,
    }
    return service.client.submit({"budget": {"trials": trials}, **job}).id


def list_running_trials(service, job):
    return [
        trial
        for trial in service.client.list_trials(job)
        if trial.state == "running" and trial.progress is not None
    ]


def test_trials_appear_in_ray_dashboard(service):
    space = {"name": "nsc", "width": 32, "repeats": 2}
    job = service.client.wait(submit_job(service, 3, name="shown", space=space, queue=["block-qnn-s"]))
    first = next(service.client.list_trials(job.id))
    assert (job.state, job.done, first.params) == ("completed", 3, 6_125_802)
    assert first.reward == first.metrics["accuracy"]

    url, token_file = re.search(r"open (\S+) and paste the token in (.+)", service.banner).groups()
    assert httpx.get(f"{url}/api/v0/tasks", trust_env=False).status_code == 401
    headers = {"Authorization": f"Bearer {Path(token_file).read_text()}"}
    with httpx.Client(base_url=f"{url}/api/v0", headers=headers, trust_env=False, timeout=30) as dashboard:

        def get_finished_tasks():
            rows = dashboard.get("/tasks", params={"limit": 1000}).json()["data"]["result"]["result"]
            return {row["name"]: row["task_id"] for row in rows if row["state"] == "FINISHED"}

        names = {f"shown ({job.id}) trial {number}" for number in (1, 2, 3)}
        wait_until(lambda: names <= get_finished_tasks().keys())
        # The controller's own calls to its workers must not appear as tasks.
        assert {name for name in get_finished_tasks() if job.id not in name} <= {"_Actor.__init__"}
        task = get_finished_tasks()[f"shown ({job.id}) trial 1"]
        log = dashboard.get("/logs/file", params={"task_id": task, "suffix": "out"}).text
    assert re.search(rf"trial 1: reward {first.reward:.4f}; best so far [\d.]+; [123] of 3", log)
    assert "trial 2" not in log


def test_readme_curl_example_runs(service):
    script = next(block for block in README.read_text().split("```sh\n") if "api()" in block).partition(
        "```"
    )[0]
    script = script.replace("http://127.0.0.1:8470", service.url).replace('"trials": 12', '"trials": 1')
    script = script.replace('"budget"', f'"final": false, "proxy": {json.dumps(FAST_PROXY)}, "budget"')
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, "NASMITH_HOME": str(service.home), "PATH": path, "no_proxy": "127.0.0.1"}
    output = subprocess.run(
        ["bash", "-ec", script], env=env, capture_output=True, text=True, check=True
    ).stdout
    job = next(service.client.list_jobs())
    assert (job.state, job.spec.agent.name) == ("completed", "q_learning")
    assert f'{{"items":[{{"id":"{job.id}-1"' in output


def test_cli_uploads_data_outside_roots_and_reports_corrupt_file(service, digits, tmp_path):
    data = shutil.copytree(digits, tmp_path / "my [red]set")
    (data / "3" / "broken.png").write_bytes(b"\x89PNG")
    output, stderr, exit_code = run_cli(
        service.home, "search", data, "--trials", 2, "--max-params", "200k", *FAST_SEARCH_OPTIONS, "--json"
    )
    assert (exit_code, output["job"]["state"], output["job"]["name"]) == (0, "completed", "my [red]set")
    assert len(output["best"]) == 2 and all(trial["params"] <= 200_000 for trial in output["best"])
    assert stderr.index("broken.png") < stderr.index("trial ")
    assert "my [red]set" in run_cli(service.home, "jobs")[0]


def test_unreadable_data_fails_the_job_with_the_cause(service):
    (service.root / "empty").mkdir()
    assert "no images" in service.client.wait(submit_job(service, data="empty")).error


def test_job_fails_early_if_all_trials_diverge(service):
    job = service.client.wait(submit_job(service, 50, proxy={**FAST_PROXY, "optimizer": "sgd", "lr": 1e30}))
    assert job.state == "failed" and "NaN" in job.error and job.done < 12


def test_jobs_share_the_workers_and_cancel_frees_them(service):
    first = submit_job(service, 10**6)
    wait_until(lambda: service.client.get_job(first).done)
    second = submit_job(service, 1, proxy=ENDLESS_PROXY)
    wait_until(lambda: list_running_trials(service, second))
    done = service.client.get_job(first).done
    wait_until(lambda: service.client.get_job(first).done > done)
    for job in (first, second):
        service.client.cancel_job(job)
    third = submit_job(service, proxy=ENDLESS_PROXY)
    wait_until(lambda: len(list_running_trials(service, third)) == 2)
    service.client.cancel_job(third)


@pytest.mark.cluster
def test_trial_is_retried_after_worker_is_killed(service):
    job = submit_job(service, 1, name="victim", proxy=ENDLESS_PROXY)
    wait_until(lambda: list_running_trials(service, job))
    wait_until(lambda: service.find_processes("victim"))[0].kill()
    wait_until(lambda: [trial for trial in list_running_trials(service, job) if trial.lost_leases == 1])
    service.client.cancel_job(job)
    assert service.client.wait(submit_job(service)).trials == {"completed": 2}


def test_workers_run_at_the_service_priority(service):
    job = submit_job(service, 1, name="priority", proxy=ENDLESS_PROXY)
    (worker,) = wait_until(lambda: service.find_processes(f"({job}) trial"))
    service.client.cancel_job(job)
    assert worker.nice() == os.nice(0)


@pytest.mark.cluster
def test_killed_master_restarts_without_data_loss(service):
    job = submit_job(service, 12)
    wait_until(lambda: service.client.get_job(job).done >= 2)
    before = [trial for trial in service.client.list_trials(job) if trial.state == "completed"]
    service.find_processes("nasmith_master")[0].kill()
    assert service.client.wait(job).trials == {"completed": 12}
    after = list(service.client.list_trials(job))
    assert all(trial in after for trial in before)


def test_winner_latency_is_measured_and_within_limit(service):
    space = {"name": "nsc", "max_layers": 3, "repeats": 1}
    job = service.client.wait(submit_job(service, 2, space=space, limits={"latency_ms": 500}))
    winner = service.client.list_best_trials(job.id)[0]
    assert job.state == "completed" and job.latency_model
    assert winner.latency_measured and 0 < winner.latency_ms <= 500


def test_second_service_on_state_directory_is_refused(service):
    _, stderr, exit_code = run_cli(service.home, "serve", "--port", 0)
    assert exit_code == 1 and f"already running on {service.home} at {service.url}" in stderr


def test_token_is_private_and_required(service, tmp_path):
    assert (service.home / "token").stat().st_mode & 0o777 == 0o600
    _, stderr, exit_code = run_cli(tmp_path, "jobs", env={"NASMITH_URL": service.url})
    assert exit_code == 1 and "token" in stderr


def test_search_result_exports_predicts_and_retrains(service, digits, tmp_path):
    space = {"name": "nsc", "max_layers": 5, "width": 4, "repeats": 1}
    job = service.client.wait(
        submit_job(
            service, 4, space=space, halving={"levels": 2, "factor": 2}, final={"epochs": 2, "slice": 0.05}
        )
    )
    winner, baseline = job.result.models
    assert (job.state, baseline.label, winner.epochs, baseline.epochs) == ("completed", "resnet", 2, 2)
    assert winner.interval[0] < winner.score < winner.interval[1] and winner.latency_ms > 0
    assert {t.role for t in service.client.list_trials(job.id) if t.test_metrics} == {"winner", "baseline"}

    output, _, _ = run_cli(service.home, "export", job.id, "--out", tmp_path, "--json")
    names = {"model.py", "model.safetensors", "model.onnx", "metadata.json", "time_model.py"}
    assert {Path(file).name for file in output["files"]} == names
    delivered = next(model for model in job.result.models if model.label == job.result.delivered)
    metadata = json.loads((tmp_path / "metadata.json").read_text())
    assert (metadata["label"], metadata["scores"]["test"]["accuracy"]) == (delivered.label, delivered.score)
    assert "ms an image" in subprocess.check_output([sys.executable, tmp_path / "time_model.py"], text=True)
    other = baseline if delivered is winner else winner
    _, stderr, exit_code = run_cli(service.home, "export", job.id, "--out", tmp_path, "--model", other.label)
    assert exit_code == 1 and "exists already" in stderr
    rows, _, _ = run_cli(service.home, "predict", job.id, digits / "7", "--json")
    expected_classes = [row["class"] for row in predict_files(ExportedModel(tmp_path), [digits / "7"])]
    assert len(rows) == 60 and [row["class"] for row in rows] == expected_classes

    retrained = run_cli(service.home, "train", job.id, "--width", 6, "--epochs", 1, "--json")[0]
    assert retrained["best"][0]["key"] == service.client.list_best_trials(job.id)[0].key
    assert retrained["best"][0]["params"] > winner.params and len(retrained["job"]["result"]["models"]) == 1
    wait_until(
        lambda: (
            {path.suffix for path in (service.home / "models" / job.id).iterdir()} == {".export", ".samples"}
        )
    )
    assert run_cli(service.home, "delete", job.id)[2] == 0 and not (service.home / "models" / job.id).exists()


@pytest.mark.cluster
def test_detection_job_compares_winner_with_baseline(service, scenes, tmp_path):
    directory, space = scenes
    job = {"data": str(directory), "space": space, "agent": "ppo", "budget": {"trials": 3}}
    job |= {"proxy": {"epochs": 2}, "final": {"epochs": 10}}
    with pytest.raises(ApiError, match="outside the data roots"):
        service.client.submit(job)
    job["space"] = {**space, "weights": Path(shutil.copy(space["weights"], service.root)).name}
    finished_job = service.client.wait(service.client.submit(job).id)
    assert (finished_job.state, finished_job.error) == ("completed", None)
    winner, panet = finished_job.result.models
    assert (finished_job.result.metric, panet.label, len(panet.per_class)) == ("ap", "panet", 3)
    assert panet.macs == pytest.approx(winner.macs, rel=0.05)
    assert panet.epochs == winner.epochs == 10 and panet.lead_interval[0] < panet.lead_interval[1]
    arguments = (
        "predict",
        finished_job.id,
        directory / "test",
        "--out",
        tmp_path,
        "--min-score",
        0,
        "--json",
    )
    rows, _, status = run_cli(service.home, *arguments)
    assert status == 0 and len(rows) == len(list(tmp_path.iterdir())) == 4 and rows[0]["boxes"]

    rejected_job = service.client.wait(service.client.submit({"data": str(directory), "space": "nsc"}).id)
    assert "is for classification, but this is a detection set" in rejected_job.error


@pytest.mark.cluster
def test_supernet_resumes_after_worker_loss_and_exports_each_task(service, multitask, tmp_path):
    client = service.client
    spec = {
        "data": str(multitask),
        "space": {"name": "fbnetv5", "backbone_layers": 1, "stages": 1, "width": 8, "head_depth": 0},
        "agent": {"steps": 120},
        "proxy": {"batch_size": 2},
        "final": {"epochs": 0.1, "lr": 1e-9, "slice": 1, "baselines": "none"},
    }
    job = client.submit(spec).id
    wait_until(lambda: client.get_probabilities(job).done[-1:] > [0.6])
    wait_until(lambda: service.find_processes(f"({job}) trial"))[0].kill()
    wait_until(lambda: client.get_trial(f"{job}-1").lost_leases)
    progress_values = []
    wait_until(
        lambda: progress_values.append(client.get_probabilities(job).done[-1]) or progress_values[-1] == 1
    )
    assert min(progress_values) > 0.1, "the trial restarted from step 0"
    finished_job = client.wait(job)
    assert finished_job.state == "completed", finished_job.error
    for outcome in (finished_job.result, *finished_job.result.others):
        (best,) = client.list_best_trials(job, 1, outcome.task)
        assert (best.task, best.role, best.id) == (outcome.task, "winner", outcome.models[0].trial)
        # The learning rate is near zero, so the subnet keeps the loss that it had in the supernet.
        assert best.metrics["loss"] == pytest.approx(client.get_trial(best.parent).metrics["loss"], rel=0.25)
        client.export(job, tmp_path / outcome.task, task=outcome.task)
        (row,) = predict_files(ExportedModel(tmp_path / outcome.task), [multitask / "test/images/16.png"])
        assert {"segmentation": "areas", "detection": "boxes", "classification": "class"}[outcome.task] in row


def test_browser_submits_watches_and_downloads(service, digits, tmp_path):
    require_dependency(CHROMIUM, "Chromium")
    archive, name = shutil.make_archive(tmp_path / "my digits", "zip", digits), "<img src=x> digits"
    with open_browser(service.url) as (page, errors):
        page.goto(run_cli(service.home, "token", "--link")[0].strip())
        page.get_by_role("main").get_by_role("link", name="New search").click()
        page.get_by_label("Or upload").set_input_files(archive)
        for label, value in {
            "Name": name,
            "Time": "soon",
            "Architectures": "2",
            "Maximum parameters": "9k",
        }.items():
            page.get_by_label(label, exact=True).fill(value)
        page.get_by_role("button", name="Start").click()
        page.locator("[id='budget.time-error']", has_text="not a duration").wait_for()
        assert len(errors) == 1 and "422" in errors.pop()  # Chromium logs every 4xx response

        page.get_by_label("Time", exact=True).fill("30s")
        page.get_by_role("button", name="Start").click()
        page.get_by_role("button", name="Pause").click()
        page.get_by_role("button", name="Resume").click()
        page.locator("#head .state.completed").wait_for()
        assert page.locator("h1").inner_text() == name
        job_page = page.url

        for number in (1, 2):
            page.get_by_label(f"compare trial {number}", exact=True).check()
        page.get_by_role("button", name="Compare two").click()
        page.get_by_role("heading", name="Learning curves").wait_for()
        page.goto(f"{job_page}/data")
        assert page.locator(".samples img").evaluate_all("all => all.map(i => i.naturalWidth)") == [128] * 24

        page.goto(job_page)
        page.get_by_role("link", name="winner").click()
        page.get_by_role("heading", name="Predictions").wait_for()
        with page.expect_download() as download:
            page.get_by_role("link", name="Download the model").click()
        assert "model.onnx" in zipfile.ZipFile(download.value.path()).namelist()
        page.get_by_role("button", name="Train").click()
        page.get_by_role("button", name="Cancel").click()
        page.get_by_role("button", name="Delete").click()
        page.get_by_role("link", name="API").click()
        page.get_by_text("POST /v1/jobs/{job_id}/ask").wait_for()

        report = run_cli(service.home, "report", job_page.rpartition("/")[2], "--json", cwd=tmp_path)[0][
            "file"
        ]
        page.goto((tmp_path / report).as_uri())
        assert page.locator(".samples img").count() == 48 and errors == []
