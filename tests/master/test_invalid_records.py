"""An invalid stored record, or an exception in one job, affects only that job."""

import json
import logging

import pytest
import sqlalchemy as sa

from nasmith.agents import Proposal
from nasmith.agents.random import RandomAgent
from tests.master.conftest import PREPARATION_RESULT, SQLITE_ONLY

SURROGATE_SPEC = json.dumps({"data": {"path": "set", "ignore": ["caf\udce9"]}})


def overwrite_column(api, table, column, value, job_id):
    """Store `value` unvalidated, and restart the master."""
    key = "id" if table == "jobs" else "job"
    with sa.create_engine(api.database_url, poolclass=sa.NullPool).begin() as connection:
        statement = sa.text(f"update {table} set {column} = :value where {key} = :job")
        connection.execute(statement, {"value": value, "job": job_id})
    api.restart_master()


def assert_routes_succeed(api, job_id):
    job_routes = ("", "/trials", "/best", "/report", "/trials.csv", "/events")
    pages = ("/", "/metrics", f"/jobs/{job_id}", f"/jobs/{job_id}/data", f"/trials/{job_id}-1")
    for url in (*pages, *(f"/v1/jobs/{job_id}{route}" for route in job_routes)):
        assert api.http.get(url).status_code == 200, url


@pytest.mark.parametrize(
    ("database", "table", "column", "value", "cause"),
    [
        ("sqlite", "jobs", "spec", SURROGATE_SPEC, "surrogate"),
        ("postgresql", "jobs", "spec", SURROGATE_SPEC, "surrogate"),
        ("sqlite", "jobs", "spec", '{"data": "set", "removed": 1}', "spec.removed: unknown key"),
        ("sqlite", "jobs", "data", "{", "JSONDecodeError"),
        ("sqlite", "jobs", "state", "unknown", "state: "),
        ("postgresql", "trials", "metrics", "[]", "metrics: "),
        ("sqlite", "trials", "encoding", '"\\udce9"', "surrogate"),
    ],
    indirect=["database"],
)
def test_invalid_record_fails_only_its_job(api, caplog, table, column, value, cause):
    valid_id, invalid_id = api.submit_prepared_job(), api.submit_prepared_job()
    api.run_trials(invalid_id, lambda _: {"reward": 1}, count=1)
    trial = api.ask_trial(invalid_id)
    overwrite_column(api, table, column, value, invalid_id)
    jobs = api.get_json("jobs")["items"]
    assert [job["state"] for job in jobs] == ["failed", "running"] and cause in jobs[0]["error"]
    assert any(record.exc_info and cause in record.getMessage() for record in caplog.records)
    assert [job["id"] for job in api.post("work", pool={}).json()["jobs"]] == [valid_id]
    assert 'nasmith_jobs{state="failed"} 1' in api.http.get("/metrics").text
    assert api.post_with_lease("heartbeat", trial).json()["stop"]
    assert_routes_succeed(api, invalid_id)
    assert api.http.delete(f"/v1/jobs/{invalid_id}").status_code == 204
    assert [job["id"] for job in api.get_json("jobs")["items"]] == [valid_id]


@SQLITE_ONLY
def test_undecodable_trials_of_completed_job_are_shown_as_failed(api):
    api.run_trials(job_id := api.submit_job(trials=2))
    overwrite_column(api, "trials", "note", "{", job_id)
    assert ["JSONDecodeError" in trial["error"] for trial in api.list_trials(job_id)] == [True, True]
    assert_routes_succeed(api, job_id)


@SQLITE_ONLY
def test_stored_job_with_nul_in_an_option_continues(api):
    job_id = api.submit_job(space={"name": "choices", "decisions": {"a": ["option"]}})
    spec = json.dumps(api.get_job(job_id)["spec"]).replace("option", "\\u0000")
    overwrite_column(api, "jobs", "spec", spec, job_id)
    assert api.run_trials(job_id, lambda _: {"reward": 1})["state"] == "completed"


@SQLITE_ONLY
def test_surrogate_from_an_agent_fails_its_job(api, monkeypatch):
    def raise_error(*_):
        raise ValueError("caf\udce9")

    # pytest-xdist cannot transfer a captured log that contains a surrogate.
    monkeypatch.setattr(logging.getLogger("nasmith_master"), "propagate", False)
    monkeypatch.setattr(logging, "lastResort", logging.NullHandler())
    monkeypatch.setattr(RandomAgent, "propose", raise_error)
    assert api.run_trials(api.submit_job())["error"].endswith(r"ValueError: caf\udce9")
    proposal = Proposal(dict.fromkeys("abcd", 0), {"text": "caf\udce9"})
    monkeypatch.setattr(RandomAgent, "propose", lambda *_: [proposal])
    assert "surrogates not allowed" in api.run_trials(api.submit_job())["error"]


@SQLITE_ONLY
def test_late_tell_keeps_the_failure_of_a_job_that_did_not_time_out(api, monkeypatch):
    trial = api.ask_trial(job_id := api.submit_job(budget={"trials": 50, "time": 60}))
    monkeypatch.setattr(RandomAgent, "propose", lambda *_: 1 / 0)
    error = api.run_trials(job_id)["error"]
    api.advance_clock(job_id, 100)
    assert api.post_with_lease("tell", trial, reward=1).json()["state"] == "completed"
    assert (api.get_job(job_id)["state"], api.get_job(job_id)["error"]) == ("failed", error)


@SQLITE_ONLY
def test_exception_in_a_state_change_fails_the_job_and_logs_its_traceback(api, monkeypatch, caplog):
    trial = api.ask_trial(job_id := api.submit_job(budget={"time": 10}))
    with monkeypatch.context() as patch:
        patch.setattr("nasmith_master.jobs.state_machine.is_search_finished", lambda *_, **__: 1 / 0)
        api.advance_clock(job_id, 10)
    api.post_with_lease("tell", trial, reward=1)
    assert "ZeroDivisionError" in api.get_job(job_id)["error"] and "1 / 0" in caplog.text


@SQLITE_ONLY
def test_wrapped_errors_log_their_traceback(api, caplog):
    assert api.post("jobs", trainer="external", space={"width": -1}).status_code == 422
    assert "Traceback" in caplog.text and "ValidationError" in caplog.text
    caplog.clear()
    assert api.http.get("/v1/jobs/absent").status_code == 404 and not caplog.text
    job_id = api.post("jobs", data="set", space="nsc", reward={"metric": "miou"}).json()["id"]
    assert (
        api.post(f"jobs/{job_id}/stage", stage="preparing", prepared=PREPARATION_RESULT).json()["state"]
        == "failed"
    )
    assert "Traceback" in caplog.text
