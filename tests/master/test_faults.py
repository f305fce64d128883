"""Recovery from database and disk failures."""

import errno

import pytest
import sqlalchemy as sa
from sqlalchemy.exc import OperationalError

from nasmith_master.storage import advisory_lock
from nasmith_master.storage.database import JobStore


def disconnect_after_commit(api, monkeypatch, write_method):
    """Make the next call of the store's bound `write_method` commit and then raise a connection error."""

    def write_and_disconnect(*arguments):
        monkeypatch.setattr(api.master.store, write_method.__name__, write_method)
        write_method(*arguments)
        raise OperationalError("", None, OSError("server closed the connection unexpectedly"))

    monkeypatch.setattr(api.master.store, write_method.__name__, write_and_disconnect)


def test_unacknowledged_tell_is_counted_once(api, monkeypatch):
    trial = api.ask_trial(job_id := api.submit_job(trials=3))
    disconnect_after_commit(api, monkeypatch, api.master.store.save_job)
    assert api.post_with_lease("tell", trial, reward=100).status_code == 503
    assert api.post_with_lease("tell", trial, reward=200).json()["reward"] == 100
    assert api.run_trials(job_id)["trials"] == {"completed": 3}
    assert sorted(trial["sequence"] for trial in api.list_trials(job_id)) == [1, 2, 3]


def test_unacknowledged_ask_is_leased_again(api, monkeypatch):
    job_id = api.submit_job(trials=3)
    disconnect_after_commit(api, monkeypatch, api.master.store.save_job)
    assert api.post(f"jobs/{job_id}/ask", lease_seconds=0.1).status_code == 503
    with api.http:
        while api.run_trials(job_id)["state"] == "running":
            pass
        assert [trial["lost_leases"] for trial in api.list_trials(job_id)] == [1, 0, 0]


def test_database_outage_expires_no_lease(api, fake_clock, monkeypatch):
    first, second = (api.ask_trial(job_id, lease_seconds=20) for job_id in [api.submit_job()] * 2)
    disconnect_after_commit(api, monkeypatch, api.master.store.save_job)
    api.post_with_lease("tell", first, reward=1)
    fake_clock.advance(100)
    api.advance_clock(first["job"])
    assert api.get_json(f"trials/{second['id']}")["state"] == "running"


def test_unacknowledged_submission_is_started(api, monkeypatch):
    disconnect_after_commit(api, monkeypatch, api.master.store.create_job)
    assert api.post("jobs", data="set").status_code == 503
    api.master.check_database()
    assert [job.state for job in api.master.list_schedulable_jobs()] == ["preparing"]


def test_upload_to_full_disk_returns_503(api, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    trial = api.ask_trial(api.submit_prepared_job(space="fbnetv5", agent="supernet", budget={"time": 600}))
    monkeypatch.setattr("os.fsync", raise_disk_full)
    url = f"/v1/trials/{trial['id']}/files/checkpoint"
    response = api.http.put(url, content=b"weights", headers={"Lease": trial["lease"]})
    assert response.status_code == 503 and "No space" in response.text
    assert api.http.get(url).status_code == 204


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_advisory_lock_is_reacquired_after_disconnect(api, monkeypatch):
    monkeypatch.setattr(advisory_lock, "WAIT_SECONDS", 0.2)
    with sa.create_engine(api.database_url, poolclass=sa.NullPool).connect() as connection:
        connection.exec_driver_sql(
            "select pg_terminate_backend(pid, 5000) from pg_locks where locktype = 'advisory'"
        )
    api.master.check_database()
    with pytest.raises(advisory_lock.DatabaseLockedError):
        JobStore(api.database_url)
