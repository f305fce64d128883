"""Behavior under high concurrency, and with exhausted memory or disk space."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from nasmith.client.user import Client
from nasmith.errors import TrialCancelledError
from nasmith.space import make_space
from nasmith.utils.heartbeat import KeepAlive
from nasmith_worker.worker import Worker
from tests.master.conftest import SEARCH_ONLY, SQLITE_ONLY
from tests.support.service import ENDLESS_PROXY, FAST_PROXY


def test_concurrent_ask_returns_unique_keys(api):
    """Many of this space's encodings are the same network."""
    space = {"name": "cell", "nodes": 3, "ops": ["none", "skip_connect", "nor_conv_1x1", "nor_conv_3x3"]}
    job, status_codes = api.submit_job(trials=64, space=space), set()

    def poll_job():
        while api.get_job(job)["state"] == "running":
            status_codes.update(
                api.http.get(f"/v1/jobs/{job}/{page}").status_code for page in ("best", "trials")
            )

    with api.http, ThreadPoolExecutor(34) as pool:
        trainer_futures = [
            pool.submit(api.run_trials, job, lambda trial: {"reward": trial["number"]}) for _ in range(32)
        ]
        for future in [pool.submit(poll_job), pool.submit(poll_job), *trainer_futures]:
            future.result()
        trials = api.list_trials(job)
    keys = list(map(make_space(space.pop("name"), space).key, (trial["encoding"] for trial in trials)))
    assert status_codes == {200} and 16 < len(keys) == len(set(keys)) < 64


def test_seed_determines_trials_of_concurrent_asks(api):
    def lease_keys(seed):
        job = api.submit_job(trials=16, seed=seed)
        with ThreadPoolExecutor(16) as pool:
            return {trial["key"] for trial in pool.map(api.ask_trial, [job] * 16)}

    with api.http:
        first = lease_keys(1)
        assert len(first) == 16 and first == lease_keys(1) != lease_keys(2)


@SQLITE_ONLY
def test_search_trial_cannot_store_checkpoint(api):
    trial = api.ask_trial(job := api.submit_prepared_job(trials=500))
    url = f"/v1/trials/{trial['id']}/files/checkpoint"
    assert api.http.put(url, content=b"weights", headers={"Lease": trial["lease"]}).status_code == 409
    assert api.get_job(job)["state"] == "running" and not list((api.directory / "models").rglob("*"))


@pytest.fixture
def worker_setup(api, master_url, digits):
    """Yield a client, an in-process worker, and a function that submits and prepares a job."""
    api.master.data_roots.append(digits)
    client, worker = Client(master_url, "secret"), Worker(master_url, "secret", thread_count=1, use_gpu=False)

    def prepare_job(**spec):
        job = client.submit({"data": str(digits), "agent": "random", **SEARCH_ONLY, **spec})
        worker.run_stage(job)
        return client.get_job(job.id)

    yield client, worker, prepare_job
    gc.unfreeze()


@SQLITE_ONLY
def test_out_of_memory_fails_only_its_trial(worker_setup, monkeypatch):
    client, worker, prepare_job = worker_setup
    job = prepare_job(budget={"trials": 2}, proxy=FAST_PROXY)
    with monkeypatch.context() as patch:
        patch.setattr("nasmith.training.trainer.Trainer.run", lambda *_, **__: bytearray(2**62))
        worker.run_trial(job, client.ask(job.id))
    worker.run_trial(job, client.ask(job.id))
    failed, completed = client.list_trials(job.id)
    assert failed.error.startswith("out of memory") and completed.state == "completed"


@SQLITE_ONLY
def test_cancelled_trials_leak_no_tensors(worker_setup, monkeypatch):
    client, worker, prepare_job = worker_setup
    job = prepare_job(space={"name": "nsc", "max_layers": 5}, budget={"trials": 100}, proxy=ENDLESS_PROXY)

    def cancel_trial(keep_alive, progress):
        raise TrialCancelledError

    monkeypatch.setattr(KeepAlive, "__call__", cancel_trial)
    worker._cache.get_factories(job, lambda _: None)
    tensor_counts = []
    for index in range(100):
        worker.run_trial(job, client.ask(job.id))
        if index in (9, 99):
            gc.collect()
            tensor_counts.append(
                sum(type(value) in (torch.Tensor, torch.nn.Parameter) for value in gc.get_objects())
            )
    assert tensor_counts[1] <= tensor_counts[0] and client.get_job(job.id).trials == {"running": 100}
