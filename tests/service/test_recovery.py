"""Recovery from a crash, through the command line."""

import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import nasmith
from nasmith.settings import Settings
from nasmith_master.storage.database import JobStore
from tests.support.service import ServiceProcess, have_exited, run_cli, wait_until

JOB = {"trainer": "external", "space": {"name": "choices", "decisions": {"a": [1, 2]}}, "agent": "random"}


def test_restore_after_sigkill_ignores_the_stale_write_ahead_log(tmp_path):
    home, backup = tmp_path / "home", tmp_path / "backup"
    with ServiceProcess(home, "--master-only") as service:
        first_job = service.client.submit(JOB).id
        summary, stderr, exit_code = run_cli(home, "backup", backup, "--json")
        assert exit_code == 0 and summary["job_count"] == 1, stderr
        second_job = service.client.submit(JOB).id
        _, stderr, exit_code = run_cli(home, "restore", backup, "--yes")
        assert exit_code == 1 and f"already running on {home} at {service.url}" in stderr
        (master,) = service.find_processes("nasmith_master")
        service.process.send_signal(signal.SIGSTOP)  # so that it does not restart the master
        master.kill()
        wait_until(lambda: have_exited([master]))
        service.stop(signal.SIGKILL)
    assert (home / "nasmith.db-wal").stat().st_size and (home / "service.lock").read_text()
    summary, stderr, exit_code = run_cli(home, "restore", backup, "--yes", "--json")
    assert exit_code == 0, stderr
    assert read_job_ids(home) == [first_job]
    assert read_job_ids(Path(summary["replaced_directory"])) == [second_job, first_job]


def read_job_ids(directory):
    with closing(JobStore(f"sqlite:///{directory}/nasmith.db")) as store:
        return [job.id for _, job in store.list_jobs(None, 10)]


def test_backup_without_a_database_fails_and_writes_nothing(tmp_path):
    _, stderr, exit_code = run_cli(tmp_path, "backup", tmp_path / "backup")
    assert exit_code == 1 and f"nothing to back up: there is no database at {tmp_path}" in stderr
    assert not (tmp_path / "backup").exists() and not (tmp_path / "nasmith.db").exists()


def test_master_startup_error_names_the_database_error(tmp_path, monkeypatch):
    JobStore(f"sqlite:///{tmp_path}/nasmith.db").close()
    with closing(sqlite3.connect(tmp_path / "nasmith.db")) as connection:
        query = "SELECT rootpage, page_size FROM sqlite_master, pragma_page_size WHERE tbl_name = 'jobs'"
        pages = connection.execute(query).fetchall()
    with (tmp_path / "nasmith.db").open("r+b") as file:
        for page_number, page_size in pages:
            file.seek((page_number - 1) * page_size)
            file.write(b"\xff" * page_size)
    monkeypatch.setattr("nasmith.launcher.service.MAX_QUICK_EXITS", 1)
    with (
        pytest.raises(nasmith.NasmithError, match=r"could not start: .* database disk image is malformed"),
        nasmith.connect(workers=False, settings=Settings(home=tmp_path)) as client,
    ):
        client.get_status()
    assert "Traceback" in (tmp_path / "service.log").read_text()
