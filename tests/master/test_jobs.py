import json

import pytest

from nasmith import plugins
from nasmith.agents.random import RandomAgent

SMALL_SPACE = {"name": "choices", "decisions": {"a": [1, 2], "b": [3, 4, 5]}}


def list_encodings(api, job_id):
    return [trial["encoding"] for trial in api.list_trials(job_id)]


def test_job_uses_trial_budget_and_ranks_trials(api):
    job_id = api.submit_job(trials=7)
    finished_job, rewards = api.run_trials(job_id), [trial["reward"] for trial in api.list_trials(job_id)]
    assert (finished_job["state"], finished_job["done"], finished_job["best_reward"]) == (
        "completed",
        7,
        max(rewards),
    )
    assert [t["reward"] for t in api.get_json(f"jobs/{job_id}/best", k=3)["items"]] == sorted(rewards)[:-4:-1]


def test_job_completes_when_space_is_exhausted(api):
    finished_job = api.run_trials(api.submit_job(trials=50, space=SMALL_SPACE))
    assert (finished_job["state"], finished_job["done"]) == ("completed", 6)


@pytest.mark.parametrize("agent", plugins.list_installed("agent"))
def test_rebuilt_agent_proposes_same_encodings(api, agent, monkeypatch):
    monkeypatch.setattr("nasmith_master.jobs.sampler.SNAPSHOT_INTERVAL", 8)
    uninterrupted, restarted = (api.submit_job(trials=36, agent=agent, seed=3) for _ in range(2))
    api.run_trials(uninterrupted)
    for _ in range(3):
        api.run_trials(restarted, count=12)
        api.restart_master()
    assert list_encodings(api, restarted) == list_encodings(api, uninterrupted)


def test_pause_stops_the_clock_and_new_trials(api):
    job_id = api.submit_job(budget={"time": 10})
    api.advance_clock(job_id, 5)  # an external job's clock starts with its first trial
    trial = api.ask_trial(job_id)
    api.advance_clock(job_id, 4)
    assert api.post(f"jobs/{job_id}/pause").json()["state"] == "paused"
    api.restart_master()
    api.advance_clock(job_id, 100)
    response = api.post(f"jobs/{job_id}/ask")
    assert (response.status_code, response.headers["Job-State"]) == (204, "paused")
    assert api.post_with_lease("tell", trial, reward=1).status_code == 200
    resumed = api.post(f"jobs/{job_id}/resume").json()
    assert (resumed["state"], resumed["elapsed"]) == ("running", 4)
    assert api.ask_trial(job_id)


def test_clock_stops_without_workers(api):
    job_id = api.submit_prepared_job(budget={"time": 10})
    api.advance_clock(job_id, 100, has_workers=False)
    assert api.get_job(job_id)["elapsed"] == 0
    assert "waiting for a controller" in api.get_job(job_id)["status"]


def test_deadline_cancels_running_trials(api):
    job_id = api.submit_prepared_job(budget={"time": 10})
    api.post_with_lease("tell", api.ask_trial(job_id), reward=1)
    running_trial = api.ask_trial(job_id)
    api.advance_clock(job_id, 10)
    assert api.get_job(job_id)["state"] == "completed"
    assert api.post_with_lease("heartbeat", running_trial).json()["stop"] is True
    assert api.post_with_lease("tell", running_trial, reward=2).status_code == 409


def test_external_result_after_deadline_is_accepted(api):
    job_id = api.submit_job(budget={"time": 10})
    trial = api.ask_trial(job_id)
    api.advance_clock(job_id, 10)
    assert "time budget of 10s" in api.get_job(job_id)["error"]
    api.post_with_lease("tell", trial, reward=2)
    assert [api.get_job(job_id)[key] for key in ("state", "best_reward", "trials")] == [
        "completed",
        2,
        {"completed": 1},
    ]


def test_cancel_is_final_and_keeps_results(api):
    job_id = api.submit_job()
    api.run_trials(job_id, count=2)
    running_trial = api.ask_trial(job_id)
    for _ in range(2):
        assert api.post(f"jobs/{job_id}/cancel").json()["trials"] == {"completed": 2, "cancelled": 1}
    assert api.post_with_lease("heartbeat", running_trial).json()["stop"] is True
    assert api.ask_trial(job_id) is None
    assert (
        api.post(f"jobs/{job_id}/resume").status_code
        == api.post_with_lease("tell", running_trial, reward=1).status_code
        == 409
    )


def test_job_fails_early_when_all_trials_fail(api):
    finished_job = api.run_trials(api.submit_job(trials=100), lambda trial: {"error": "CUDA out of memory"})
    assert (finished_job["state"], finished_job["done"]) == ("failed", 8)
    assert "CUDA out of memory" in finished_job["error"]


def test_failed_trials_do_not_stop_job_with_completed_trial(api):
    finished_job = api.run_trials(
        api.submit_job(trials=30), lambda t: {"reward": 1} if t["number"] == 8 else {"error": "NaN"}
    )
    assert (finished_job["state"], finished_job["trials"]) == ("completed", {"failed": 29, "completed": 1})


def test_agent_exception_fails_only_its_job(api, monkeypatch):
    broken, healthy = api.submit_job(), api.submit_job(agent="q_learning")
    monkeypatch.setattr(RandomAgent, "propose", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in api.run_trials(broken)["error"]
    assert api.run_trials(healthy)["state"] == "completed"


def test_queued_architectures_run_first_without_duplicates(api):
    first, second = {"a": 2, "b": 5}, {"a": 1, "b": 4}
    job_id = api.submit_job(trials=6, space=SMALL_SPACE, queue=[first, first])
    assert api.ask_trial(job_id)["encoding"] == first
    assert [api.post(f"jobs/{job_id}/trials", encoding=e).status_code for e in (second, second, {})] == [
        201,
        200,
        422,
    ]
    api.run_trials(job_id)
    encodings = list_encodings(api, job_id)
    assert (
        encodings[:2] == [first, second]
        and len({str(encoding) for encoding in encodings}) == len(encodings) == 6
    )


def test_warm_start_proposes_near_source_optimum(api):
    source_job_id = api.submit_job(trials=40)
    api.run_trials(source_job_id)
    warm_start_job_id = api.submit_job(trials=3, agent="surrogate", warm_start=source_job_id)
    api.run_trials(warm_start_job_id)
    assert (
        api.list_trials(warm_start_job_id)[0]["reward"] >= 11
    )  # the maximum is 12, and 2% of the space reaches 11
    response = api.post("jobs", trainer="external", space=SMALL_SPACE, warm_start=source_job_id)
    assert response.status_code == 422 and "no completed trial in this job's space" in response.text


def test_blockqnn_preset_counts_repeats_as_cached_trials(api):
    job_id = api.submit_prepared_job(
        trials=60, preset="blockqnn", agent="q_learning", space={"max_layers": 4}
    )
    finished_job = api.run_trials(job_id, lambda trial: {"reward": 50, "metrics": {"accuracy": 0.5}})
    trials = api.list_trials(job_id)
    trained_keys = [trial["key"] for trial in trials if not trial["cached"]]
    assert (finished_job["state"], finished_job["done"], len(trials)) == ("completed", 60, 60)
    assert len(set(trained_keys)) == len(trained_keys) < 60
    assert all(trial["key"] in trained_keys and trial["metrics"] == {"accuracy": 0.5} for trial in trials)


def test_pagination_returns_each_item_once(api):
    job_ids = [api.submit_job(trials=7) for _ in range(4)]
    api.run_trials(job_ids[0])
    for url, expected in (
        ("jobs", job_ids[::-1]),
        (f"jobs/{job_ids[0]}/trials", [f"{job_ids[0]}-{n + 1}" for n in range(7)]),
    ):
        pages = [api.get_json(url, limit=2)]
        while pages[-1]["next"]:
            pages.append(api.get_json(url, limit=2, cursor=pages[-1]["next"]))
        assert [item["id"] for page in pages for item in page["items"]] == expected
        assert all(page["items"] for page in pages)


def test_events_resume_after_last_event_id(api):
    job_id = api.submit_job(trials=4)
    api.run_trials(job_id)
    response = api.http.get(f"/v1/jobs/{job_id}/events", headers={"Last-Event-ID": "2"})
    events = [
        dict(line.split(": ", 1) for line in part.splitlines())
        for part in response.text.strip().split("\n\n")
    ]
    assert response.headers["content-type"].startswith("text/event-stream")
    assert [(e["event"], e.get("id")) for e in events] == [("trial", "3"), ("trial", "4"), ("job", None)]
    assert json.loads(events[-1]["data"])["state"] == "completed"


def test_resolved_spec_is_stored_and_can_be_resubmitted(api):
    job_id = api.submit_prepared_job()
    api.restart_master()
    spec = api.get_job(job_id)["spec"]
    assert (spec["space"]["width"], spec["proxy"]["images"], spec["reward"]["metric"]) == (
        32,
        100,
        "accuracy",
    )
    assert api.post("jobs", **spec).status_code == 201
