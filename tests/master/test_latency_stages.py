"""A worker's latency stages, against a real master."""

import io
import shutil
import zipfile

import pytest
from onnx import TensorProto, helper

from nasmith.client.worker import WorkerClient
from nasmith.errors import NasmithError
from nasmith.training.device import detect_hardware
from nasmith.utils.heartbeat import ignore_progress
from nasmith_worker.input_cache import InputCache
from nasmith_worker.job_cache import JobCache
from nasmith_worker.stage_handlers import STAGE_HANDLERS
from tests.master.conftest import SQLITE_ONLY

pytestmark = SQLITE_ONLY
JOB_SPEC = {
    "trainer": "nasmith",
    "data": "digits",
    "space": {"name": "nsc", "max_layers": 2, "width": 4, "repeats": 1},
    "final": {"epochs": 1, "baselines": "none"},
    "halving": {"levels": 1},
}


@pytest.fixture
def run_stage(api, master_url, digits, monkeypatch, tmp_path):
    """Yield a function that runs a job's current stage on a CPU worker and returns the updated job."""
    shutil.copytree(digits, api.data_root / "digits")
    monkeypatch.setenv("NASMITH_HOME", str(tmp_path / "node"))
    monkeypatch.setattr("nasmith.export.latency.TIMING_SECONDS", 0.02)
    with WorkerClient(master_url, "secret") as client:
        cache = JobCache(detect_hardware(use_gpu=False), InputCache(client))

        def run_current_stage(job_id):
            job = client.get_job(job_id)
            report = STAGE_HANDLERS[job.state](job, client, cache, lambda step_name: ignore_progress)
            return client.report_stage(job_id, report)

        yield run_current_stage


def create_export():
    images, logits = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, [1, 3]) for n in ("images", "logits")
    )
    graph = helper.make_graph([helper.make_node("Relu", ["images"], ["logits"])], "relu", [images], [logits])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)])
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("model.onnx", model.SerializeToString())
    return buffer.getvalue()


def test_second_job_reuses_calibration_and_notes_its_error(api, run_stage):
    first = run_stage(api.submit_job(**JOB_SPEC, limits={"latency_ms": 50}))
    second = run_stage(api.submit_job(**JOB_SPEC, limits={"latency_ms": 20}, seed=1))
    assert first.latency_model.error == second.latency_model.error > 0
    assert any(f"median error of {first.latency_model.error:.0%}" in note for note in second.data.notes)


def test_result_reuses_latency_from_measuring_stage(api, run_stage):
    model = {"weights": [0, 1e-8, 0, 0, 0], "error": 0}
    prepared = run_stage(api.submit_job(**JOB_SPEC)).model_dump(mode="json", include={"data", "hardware"})
    job_id = api.submit_job(1, **JOB_SPEC, limits={"latency_ms": 50})
    api.post(f"jobs/{job_id}/stage", stage="preparing", prepared={**prepared, "latency_model": model})
    assert (
        api.run_trials(job_id, lambda _: {"reward": 0.5, "metrics": {"accuracy": 0.5}})["state"]
        == "measuring"
    )
    assert [run_stage(job_id).state for _ in range(2)] == ["planning", "training"]
    measured_ms, winner = api.list_trials(job_id)[0]["latency_ms"], api.ask_trial(job_id)
    export_url, headers = f"/v1/trials/{winner['id']}/files/export", {"Lease": winner["lease"]}
    api.http.put(export_url, content=create_export(), headers=headers).raise_for_status()
    test = {"metrics": {"accuracy": 0.9}, "epochs": 1, "hits": ["1"] * 10}
    api.post_with_lease("tell", winner, reward=0.9, metrics={"accuracy": 0.9}, test=test).raise_for_status()
    assert run_stage(job_id).result.models[0].latency_ms == measured_ms


def test_cuda_limit_on_cpu_worker_fails_while_preparing(api, run_stage):
    with pytest.raises(NasmithError, match="workers have no GPU"):
        run_stage(api.submit_job(**JOB_SPEC, limits={"device": "cuda"}))


def test_search_resumes_with_corrected_estimates_if_measuring_rejects_every_trial(api):
    model = {"weights": [1, 0, 0, 0, 0], "error": 0}
    job_id = api.submit_prepared_job(
        model, budget={"time": 100}, final={"time": 80}, limits={"latency_ms": 2}
    )
    trial = api.ask_trial(job_id)
    api.post_with_lease("tell", trial, reward=1).raise_for_status()
    api.advance_clock(job_id, 20)
    job = api.post(f"jobs/{job_id}/stage", stage="measuring", latencies={trial["id"]: 3}).json()
    assert (job["state"], job["latency_model"]["weights"][0]) == ("running", 3)


def test_warm_start_selects_the_earlier_jobs_space(api):
    earlier_id = api.submit_prepared_job(trials=1, space="stages")
    api.run_trials(earlier_id, lambda _: {"reward": 1})
    assert api.post("jobs", data="set", warm_start=earlier_id).json()["spec"]["space"]["name"] == "stages"
