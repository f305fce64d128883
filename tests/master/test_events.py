"""A job's event stream, on a real socket."""

from unittest.mock import Mock

from nasmith.client.user import Client
from tests.master.conftest import SQLITE_ONLY

pytestmark = SQLITE_ONLY


def test_idle_stream_reads_no_trials_when_another_job_changes(api, master_url, monkeypatch):
    idle_id, busy_id = api.submit_job(), api.submit_job()
    list_finished_trials = Mock(wraps=api.master.store.list_finished_trials)
    with Client(master_url, "secret") as client:
        events = client.watch(idle_id)
        assert next(events).state == "running"
        monkeypatch.setattr(api.master.store, "list_finished_trials", list_finished_trials)
        api.run_trials(busy_id)
        assert next(events).state == "running" and not list_finished_trials.called
        api.run_trials(idle_id)
        assert [event.sequence for event in events if event.id != idle_id] == [1, 2, 3, 4, 5]


def test_stream_ends_with_last_state_when_job_is_deleted(api, master_url, caplog):
    job_id = api.submit_job()
    with Client(master_url, "secret") as client:
        events = client.watch(job_id)
        assert next(events).state == "running"
        api.master.get_runner(job_id).cancel()
        api.master.delete(job_id)
        assert list(events)[-1].state == "cancelled"
    assert "Traceback" not in caplog.text
