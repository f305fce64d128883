from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy.exc import OperationalError


def test_repeated_tell_has_no_effect(api):
    job_id = api.submit_job(trials=1)
    trial = api.ask_trial(job_id)
    first = api.post_with_lease("tell", trial, reward=0.5, metrics={"accuracy": 0.5}).json()
    assert (first["state"], first["reward"]) == ("completed", 0.5)
    api.restart_master()
    repeated = api.post_with_lease("tell", trial, reward=0.9)
    assert (repeated.status_code, repeated.json()) == (200, first)
    assert api.get_job(job_id)["done"] == 1


def test_lease_token_appears_only_in_ask_response(api):
    job_id = api.submit_job(trials=1)
    trial = api.ask_trial(job_id)
    texts = [api.http.get(url).text for url in (f"/v1/jobs/{job_id}/trials", f"/v1/trials/{trial['id']}")]
    texts += [
        api.post_with_lease("tell", trial, reward=1).text,
        api.http.get(f"/v1/jobs/{job_id}/events").text,
    ]
    texts += [api.http.get(f"/v1/jobs/{job_id}/best").text]
    assert all(trial["id"] in text and trial["lease"] not in text for text in texts)


def test_expired_lease_is_superseded_by_next_ask(api, fake_clock):
    job_id = api.submit_job(trials=1)
    expired_trial = api.ask_trial(job_id, lease_seconds=10)
    assert api.ask_trial(job_id) is None
    fake_clock.advance(11)
    api.advance_clock(job_id)
    current_trial = api.ask_trial(job_id)
    assert (current_trial["id"], current_trial["lost_leases"]) == (expired_trial["id"], 1)
    assert (
        api.post_with_lease("tell", expired_trial, reward=1).status_code
        == api.post_with_lease("heartbeat", expired_trial).status_code
        == 409
    )
    assert api.post_with_lease("tell", current_trial, reward=2).json()["reward"] == 2
    assert api.post_with_lease("tell", expired_trial, reward=1).status_code == 409


def test_tell_after_expiry_is_accepted_until_next_lease(api, fake_clock):
    job_id = api.submit_job(trials=1)
    trial = api.ask_trial(job_id, lease_seconds=10)
    fake_clock.advance(11)
    api.advance_clock(job_id)
    assert (
        api.post_with_lease("tell", trial, reward=1).json()["state"]
        == api.get_job(job_id)["state"]
        == "completed"
    )


def test_heartbeats_renew_the_lease_and_carry_progress(api, fake_clock):
    job_id = api.submit_job()
    trial = api.ask_trial(job_id, lease_seconds=10)
    for _ in range(3):
        fake_clock.advance(9)
        api.advance_clock(job_id)
        assert api.post_with_lease("heartbeat", trial, progress=0.4).json()["stop"] is False
    assert [(t["state"], t["progress"], t["lost_leases"]) for t in api.list_trials(job_id)] == [
        ("running", 0.4, 0)
    ]


def test_three_lost_leases_fail_the_trial_but_not_the_job(api):
    job_id = api.submit_job(trials=2)
    api.post_with_lease("release", api.ask_trial(job_id))
    for _ in range(3):
        released = api.post_with_lease("release", api.ask_trial(job_id), error="segfault").json()
    assert (released["number"], released["state"], released["error"]) == (
        1,
        "failed",
        "lost its worker 3 times: segfault",
    )
    assert api.run_trials(job_id)["trials"] == {"failed": 1, "completed": 1}


def test_restart_renews_active_leases(api, fake_clock):
    job_id = api.submit_job()
    trial = api.ask_trial(job_id, lease_seconds=10)
    fake_clock.advance(100)
    api.restart_master()
    fake_clock.advance(9)
    api.advance_clock(job_id)
    assert api.list_trials(job_id)[0]["state"] == "running"
    assert api.ask_trial(job_id)["key"] != trial["key"]
    assert api.post_with_lease("tell", trial, reward=1).status_code == 200


@pytest.mark.parametrize(
    "body", ['"reward": NaN', '"reward": "1"', '"reward": 1, "error": "x"', '"metrics": {}']
)
def test_invalid_tell_keeps_lease_valid(api, body):
    trial = api.ask_trial(api.submit_job())
    content, headers = f'{{"lease": "{trial["lease"]}", {body}}}', {"Content-Type": "application/json"}
    response = api.http.post(f"/v1/trials/{trial['id']}/tell", content=content, headers=headers)
    assert response.status_code == 422 and "reward" in response.json()["detail"]
    assert api.post_with_lease("tell", trial, reward=1).json()["state"] == "completed"


def test_failed_write_loses_no_trial(api, monkeypatch):
    def raise_disk_full(*_):
        raise OperationalError("", None, OSError("disk is full"))

    job_id = api.submit_job(space={"name": "choices", "decisions": {"a": [1, 2, 3]}})
    trial = api.ask_trial(job_id)
    with monkeypatch.context() as patch:
        patch.setattr(api.master.store, "save_job", raise_disk_full)
        assert (
            api.post_with_lease("tell", trial, reward=1).status_code
            == api.post(f"jobs/{job_id}/ask").status_code
            == 503
        )
    api.post_with_lease("tell", trial, reward=1)
    assert api.run_trials(job_id)["trials"] == {"completed": 3}


def test_concurrent_trainers_use_exact_trial_budget(api):
    job_id = api.submit_job(trials=100)
    with api.http, ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda _: api.run_trials(job_id), range(16)))
        trials = api.list_trials(job_id)
        assert api.get_job(job_id)["state"] == "completed"
    assert len({trial["key"] for trial in trials}) == 100
    assert sorted(trial["sequence"] for trial in trials) == list(range(1, 101))
