"""docker/compose.yaml's commands and settings as plain processes, in network namespaces."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.conftest import require_dependency
from tests.support.namespace_cluster import ROOT
from tests.support.postgres import INITDB

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]


def run_module(*arguments):
    require_dependency(os.geteuid() == 0 and INITDB and shutil.which("ip"), "root, PostgreSQL and `ip`")
    subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, check=True)


@pytest.fixture(scope="module")
def report(tmp_path_factory, digits):
    output_directory = tmp_path_factory.mktemp("scenario")
    run_module(
        "tests.cluster.cluster_scenario",
        output_directory,
        shutil.copytree(digits, output_directory / "digits"),
    )
    return json.loads((output_directory / "report.json").read_text()) | {"out": output_directory}


def test_unschedulable_job_reports_reason_and_uses_no_time(report):
    assert report["without_nodes"] == "waiting for a worker, as the Ray cluster has no node with CPUs"
    assert report["without_gpu"] == "waiting for a GPU, which none of the 2 workers has"
    assert report["elapsed_without_nodes"] == 0


def test_demand_reaches_autoscaler_and_idle_workers_stop(report):
    assert report["demand"] == {"CPU": 12}
    assert report["gpu_demand"]["GPU"] == 3 and report["went_idle"]


def test_late_nodes_download_the_data_once(report):
    assert (report["pool"]["nodes"], report["pool"]["workers"], report["cached"]) == (2, 2, [1, 1])


def test_final_training_resumes_on_another_node_after_disconnect(report):
    assert (report["job"]["state"], report["job"]["done"]) == ("completed", 12)
    assert "no heartbeat for 20 s" in (report["out"] / "master.log").read_text()
    assert report["min_progress_after_disconnect"] > 0.1 and "model.onnx" in report["files"]


def test_no_service_sends_anything_outside(report):
    assert set(report["sent_outside"].values()) == {0}


def test_log_is_json_and_contains_each_result(report):
    lines = (report["out"] / "master.log").read_text().splitlines()
    records = [json.loads(line) for line in lines if not line.startswith("nasmith is serving")]
    result_records = [
        record for record in records if record.get("job") == report["job"]["id"] and "reward" in record
    ]
    assert len(result_records) == sum(report["job"]["trials"].values())
    assert {"timestamp", "level", "service", "reward"} <= result_records[0].keys()


def test_injected_faults_lose_no_data(tmp_path):
    run_module("benchmarks.chaos", "--faults=8", "--seed=0", f"--out={tmp_path}/chaos")
    report = json.loads((tmp_path / "chaos/report.json").read_text())
    assert len(report["faults"]) == 8 and report["findings"] == [] and report["trained_by_workers"] > 8
