"""Starting, stopping and resuming the service from the command line and from Python."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from scipy.stats import kendalltau

import nasmith
from nasmith.settings import Settings
from tests.support.service import (
    FAST_SEARCH_OPTIONS,
    ServiceProcess,
    have_exited,
    run_cli,
    start_cli,
    wait_until,
)

EXTERNAL_JOB = {
    "trainer": "external",
    "space": {"name": "choices", "decisions": {"a": [1, 2, 3], "b": ["x", "y"]}},
}


def read_until(process, text):
    while text not in (line := process.stderr.readline()):
        assert line, "the command ended early"
    return line


@pytest.mark.cluster
def test_search_resumes_after_sigint_and_sigkill(tmp_path, digits):
    first = start_cli(
        tmp_path, "search", digits, "--trials", 24, "--agent", "q_learning", *FAST_SEARCH_OPTIONS
    )
    job = read_until(first, "job ").split()[1]
    read_until(first, "reward")
    os.killpg(first.pid, signal.SIGINT)
    assert f"nasmith resume {job}" in first.communicate()[1] and first.returncode == 130
    assert [item["state"] for item in run_cli(tmp_path, "jobs", "--json")[0]] == ["paused"]

    second = start_cli(tmp_path, "resume", job)
    read_until(second, "reward")
    processes = psutil.Process(second.pid).children(recursive=True)
    with nasmith.connect(settings=Settings(home=tmp_path)) as client:
        client.pause_job(job)  # stops new trials; running trials keep their leases
        before = [trial for trial in client.list_trials(job) if trial.state == "completed"]
        client.resume_job(job)
    os.killpg(second.pid, signal.SIGKILL)
    second.communicate()
    wait_until(lambda: have_exited(processes))

    with ServiceProcess(tmp_path) as service:
        assert service.client.wait(job).trials == {"completed": 24}
        after = list(service.client.list_trials(job))
        assert len({trial.key for trial in after}) == 24
        assert 2 <= len(before) < 24 and all(trial in after for trial in before)
        service.stop(signal.SIGKILL)


def test_external_trainer_reports_results_through_client(tmp_path):
    with nasmith.connect(workers=False, settings=Settings(home=tmp_path)) as client:
        job = client.submit(EXTERNAL_JOB)
        for trial in client.leases(job.id):
            client.tell(trial, trial.encoding["a"] if trial.encoding["b"] == "x" else float("nan"))
        assert client.get_job(job.id).trials == {"completed": 3, "failed": 3}
    best, _, _ = run_cli(tmp_path, "best", job.id, "-k", 1, "--json")
    assert [trial["encoding"] for trial in best] == [{"a": 3, "b": "x"}]


def test_client_starts_service_when_shared_one_stops(tmp_path):
    first_client, second_client = (
        nasmith.connect(workers=False, settings=Settings(home=tmp_path)) for _ in range(2)
    )
    with first_client:
        job = second_client.submit(EXTERNAL_JOB)
    with second_client:
        assert second_client.get_job(job.id).state == "running" and second_client.service


@pytest.mark.parametrize(
    ("args", "env", "cause"),
    [
        (["search", "no/such/directory"], {}, "no/such/directory does not exist"),
        (["search", "digits", "--time", "soon"], {}, "budget.time"),
        (["search", "digits", "--space", "nope"], {}, "unknown space"),
        (["search", "missing.yaml"], {}, "cannot read missing.yaml"),
        (["inspect", "nsc", "[[1,9,0,0,0]]"], {}, "1.type is 9"),
        (["node", "http://head"], {}, "not the address of a Ray head"),
        (["node", "127.0.0.1", "--head"], {"RAY_AUTH_TOKEN": "a"}, "not by 127.0.0.1"),
        (["best", "abc"], {}, "no job 'abc'"),
        (["jobs"], {"NASMITH_DATABASE_URL": "sqlite:////no/such/directory/db"}, "cannot open the database"),
        (["jobs"], {"NASMITH_CPUS": "many"}, "NASMITH_CPUS"),
    ],
)
def test_cli_error_names_the_cause(tmp_path, args, env, cause):
    _, stderr, exit_code = run_cli(tmp_path, *args, env=env)
    assert exit_code == 1 and cause in stderr and "Traceback" not in stderr


def test_inspect_and_data_check(tmp_path, digits):
    assert (
        run_cli(tmp_path, "inspect", "nsc", "block-qnn-s", "--classes", 10, "--json")[0]["params"]
        == 6_125_802
    )
    report, _, _ = run_cli(tmp_path, "data", "check", digits, "--json")
    assert (report["task"], report["classes"], report["repairs"]) == (
        "classification",
        list("0123456789"),
        [],
    )
    assert sum(split["images"] for split in report["splits"].values()) == 600


def test_client_and_cli_import_neither_torch_nor_ray():
    code = (
        "import sys, nasmith.cli, nasmith.launcher.connect, nasmith.jobs.validation;"
        "print({'torch', 'ray'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.cluster
def test_proxy_check_reports_and_resumes(tmp_path, digits):
    args = [
        "proxy",
        "check",
        digits,
        "--samples",
        8,
        "--epochs",
        1,
        "--max-params",
        "20k",
        *FAST_SEARCH_OPTIONS[2:],
        "--json",
    ]
    report, stderr, _ = run_cli(tmp_path, *args)
    assert len(report["rows"]) == 8 and report["calibration_runs"] == 2 and "reference run 8 of 8" in stderr
    columns = ([row[name] for row in report["rows"]] for name in ("signal", "reference"))
    assert report["tau"] == pytest.approx(kendalltau(*columns)[0]) and Path(report["plot"]).is_file()
    assert run_cli(tmp_path, *args)[:2] == (report, "")
