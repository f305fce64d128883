"""A job's clock runs at the fraction of its usable workers that it holds."""

from unittest.mock import Mock

import pytest

from nasmith.schemas.worker import PoolInfo
from tests.master.conftest import SQLITE_ONLY

pytestmark = SQLITE_ONLY
ONE_MINUTE = {"time": 60}


@pytest.fixture
def run_clock(api, monkeypatch):
    """Return a function that runs the master's clock loop for one tick of `seconds` on the given pool."""

    def run_tick(seconds, **pool):
        with monkeypatch.context() as patch:
            patch.setattr("nasmith_master.jobs.manager.time", clock := Mock())
            clock.monotonic.return_value = 0

            def advance_time(_):
                is_shutting_down, clock.monotonic.return_value = clock.monotonic() > 0, seconds
                api.master.update_pool(PoolInfo(**pool))
                return is_shutting_down

            patch.setattr(api.master.shutdown_event, "wait", advance_time)
            api.master.run_clock()

    return run_tick


def get_elapsed_seconds(api, *job_ids):
    return [api.get_job(job_id)["elapsed"] for job_id in job_ids]


def test_jobs_sharing_one_worker_are_charged_only_for_their_trials(api, run_clock):
    job_ids = [api.submit_prepared_job(budget=ONE_MINUTE) for _ in range(3)]
    for index, job_id in enumerate(job_ids):
        trial = api.ask_trial(job_id)
        run_clock(50, workers=1)
        api.post_with_lease("tell", trial, reward=1)
        run_clock(5, workers=1)
        assert get_elapsed_seconds(api, *job_ids) == [50] * (index + 1) + [0] * (2 - index)
    assert {api.get_job(job_id)["state"] for job_id in job_ids} == {"running"}


def test_clock_rate_is_held_workers_over_usable_workers(api, run_clock):
    unbounded_job, two_trial_job = (
        api.submit_prepared_job(budget={"time": 60, "trials": n}) for n in (None, 2)
    )
    for job_id in (unbounded_job, unbounded_job, unbounded_job, two_trial_job):
        api.ask_trial(job_id)
    run_clock(8, workers=4)
    assert get_elapsed_seconds(api, unbounded_job, two_trial_job) == [6, 4]


def test_one_worker_stage_is_charged_only_while_a_worker_reports(api, run_clock, fake_clock):
    preparing, waiting = (api.post("jobs", data="set").json()["id"] for _ in range(2))
    api.post(f"jobs/{preparing}/stage", stage="preparing")
    run_clock(4, workers=1)
    assert get_elapsed_seconds(api, preparing, waiting) == [4, 0]
    api.master.update_pool(PoolInfo(workers=1))
    assert "other jobs have them all" in api.get_job(waiting)["status"]
    fake_clock.advance(60)
    run_clock(4, workers=1)
    assert get_elapsed_seconds(api, preparing, waiting) == [4, 0]


def test_running_trial_of_paused_job_stops_the_clock_of_waiting_job(api, run_clock):
    paused, waiting = (api.submit_prepared_job(budget=ONE_MINUTE) for _ in range(2))
    trial = api.ask_trial(paused)
    api.post(f"jobs/{paused}/pause")
    run_clock(10, workers=1)
    api.post_with_lease("tell", trial, reward=1)
    run_clock(3, workers=1)
    assert get_elapsed_seconds(api, paused, waiting) == [0, 3]


def test_only_job_on_its_device_type_ends_at_wall_time(api, run_clock):
    job_id = api.submit_prepared_job(budget=ONE_MINUTE)
    api.ask_trial(api.submit_job())
    api.ask_trial(api.submit_prepared_job(gpu=True))
    pool = {"workers": 9, "gpu_workers": 1}
    run_clock(30, **pool)
    api.post_with_lease("tell", api.ask_trial(job_id), reward=1)
    api.ask_trial(job_id)
    run_clock(30, **pool)
    assert (api.get_job(job_id)["state"], *get_elapsed_seconds(api, job_id)) == ("completed", 60)
