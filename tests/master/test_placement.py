"""The assignment of workers to jobs, and the status of a job that has none."""

import pytest

from nasmith.schemas.worker import PollResponse, PoolInfo
from nasmith_controller.scheduler import MAX_JOB_DEMAND, FairShareScheduler

CPU_POOL = PoolInfo(workers=2)
MIXED_POOL = PoolInfo(workers=6, gpu_workers=4, device="cuda")


def create_scheduler(api):
    scheduler = FairShareScheduler()
    scheduler.update_jobs(PollResponse(version=api.master.version, jobs=api.master.list_schedulable_jobs()))
    return scheduler


@pytest.mark.parametrize(
    ("pool", "spec", "expected_status"),
    [
        (None, {}, "waiting for a controller and its workers"),
        (CPU_POOL, {"gpu": True}, "waiting for a GPU, which none of the 2 workers has"),
        (PoolInfo(problem="a disk is full"), {}, "waiting for a worker, as a disk is full"),
        (MIXED_POOL, {"gpu": True}, None),
    ],
)
def test_status_names_missing_resource(api, pool, spec, expected_status):
    job_id = api.post("jobs", data="set", **spec).json()["id"]
    if pool:
        api.master.update_pool(pool)
    assert api.get_job(job_id)["status"] == expected_status


def test_status_reports_that_other_jobs_hold_all_workers(api):
    first, second = api.submit_prepared_job(), api.submit_prepared_job()
    api.ask_trial(first), api.ask_trial(first)
    api.master.update_pool(CPU_POOL)
    assert (api.get_job(first)["status"], "other jobs" in api.get_job(second)["status"]) == (None, True)


def test_prepared_job_keeps_its_device_and_new_job_gets_gpus(api):
    cpu_job_id = api.submit_prepared_job(trials=7)
    new_job_id = api.post("jobs", data="set").json()["id"]
    scheduler = create_scheduler(api)
    assert scheduler.get_worker_demand(MIXED_POOL) == {"cpu": 7, "cuda": MAX_JOB_DEMAND}
    for device, expected in (("cpu", cpu_job_id), ("cuda", new_job_id)):
        with (
            scheduler.claim_job(device, MIXED_POOL, set()) as job,
            scheduler.claim_job(device, MIXED_POOL, {job.id}) as other_job,
        ):
            assert (job.id, other_job) == (expected, None)
    assert scheduler.get_worker_demand(PoolInfo(workers=4, gpu_workers=4, device="cuda")).keys() == {"cuda"}


def test_searches_get_equal_worker_counts_and_stage_gets_one(api):
    search_job_ids, preparing_job_id = (
        [api.submit_prepared_job() for _ in range(3)],
        api.post("jobs", data="set").json()["id"],
    )
    scheduler = create_scheduler(api)
    claims = [scheduler.claim_job("cpu", CPU_POOL, set()) for _ in range(13)]
    claimed_ids = [claim.__enter__().id for claim in claims]
    assert [claimed_ids.count(job_id) for job_id in (*search_job_ids, preparing_job_id)] == [4, 4, 4, 1]
