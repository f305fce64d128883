"""Backup and restore, on SQLite and on a PostgreSQL server."""

import io
import itertools
import json
import os
import shutil
import signal
import sqlite3
import tarfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import sqlalchemy as sa
from fastapi.testclient import TestClient

from nasmith.errors import NasmithError
from nasmith.launcher.service import lock_state_directory
from nasmith.settings import Settings
from nasmith_master.app import create_app
from nasmith_master.backup import files
from nasmith_master.backup.__main__ import main
from nasmith_master.backup.create import create_backup
from nasmith_master.backup.journal import complete_pending_restore
from nasmith_master.backup.manifest import verify_backup
from nasmith_master.backup.restore import restore_backup
from nasmith_master.jobs.manager import Master
from nasmith_master.storage.database import JobStore
from nasmith_master.storage.engine import get_database_url
from tests.master.conftest import SQLITE_ONLY, MasterApi
from tests.master.test_upgrade import REVISIONS

IMAGE_NAME = os.fsdecode(b"cats/caf\xe9.png")


class HomeApi(MasterApi):
    """A master on the state directory of `settings`."""

    def __init__(self, settings):
        store = JobStore(get_database_url(settings))
        self.master = Master(
            store, [], settings.ensure_directory("datasets"), settings.ensure_directory("models")
        )
        app = create_app(self.master, "secret", max_upload_bytes=10**6)
        self.http = TestClient(app, headers={"Authorization": "Bearer secret"})

    def add_job(self, upload_name):
        """Submit a job on a new upload, and give it a checkpoint."""
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
            (member := tarfile.TarInfo(IMAGE_NAME)).size = len(upload_name)
            tar.addfile(member, io.BytesIO(upload_name.encode()))
        self.http.put(f"/v1/datasets/{upload_name}", content=archive.getvalue()).raise_for_status()
        job_id = self.post("jobs", data={"name": upload_name}).raise_for_status().json()["id"]
        with self.master.artifacts.open_temporary_file(job_id) as file:
            file.write(job_id.encode())
            self.master.artifacts.commit_file(file, Path(file.name).with_name("1.checkpoint"))
        return job_id


@contextmanager
def run_master(settings):
    settings.ensure_directory()
    api = HomeApi(settings)
    with closing(api.master.store):
        yield api


def read_state(settings):
    """Return every row, with JSON as text, and the content of every model and upload."""
    with sa.create_engine(get_database_url(settings), poolclass=sa.NullPool).connect() as connection:
        state = {
            name: sorted(map(repr, connection.exec_driver_sql(f"SELECT * FROM {name}")))
            for name in ("jobs", "trials", "agent_data", "alembic_version")
        }
    paths = [path for name in ("models", "datasets") for path in (settings.home / name).rglob("*")]
    return state | {path.relative_to(settings.home): path.read_bytes() for path in paths if path.is_file()}


def execute_sql(settings, statement):
    with sa.create_engine(get_database_url(settings), poolclass=sa.NullPool).begin() as connection:
        connection.exec_driver_sql(statement)


def restore_without_prompt(settings, directory):
    return restore_backup(settings, directory, confirm=lambda _: None)


@pytest.fixture
def settings(tmp_path, database):
    return Settings(home=tmp_path / "home #1%", database_url=database)


@pytest.fixture
def backup(settings, tmp_path):
    """Return the directory of a backup that was created while the master was running."""
    with run_master(settings) as api:
        api.run_trials(api.submit_job(trials=4), count=2)
        api.add_job("first")
        create_backup(settings, tmp_path / "backup")
    return tmp_path / "backup"


def test_restore_returns_to_the_backup_and_can_be_undone(settings, backup, monkeypatch):
    monkeypatch.setattr("nasmith_master.backup.snapshot.BATCH_ROW_COUNT", 1)
    old_state, token = read_state(settings), settings.get_token()
    with run_master(settings) as api:
        api.add_job("second")
    new_state = read_state(settings)
    result = restore_without_prompt(settings, backup)
    assert read_state(settings) == old_state != new_state
    assert settings.get_token() == token
    restore_without_prompt(settings, result.replaced_directory)
    assert read_state(settings) == new_state


def test_backup_holds_no_secret_cache_or_partial_file(settings, backup, tmp_path):
    settings.get_token()
    (job_directory,) = settings.ensure_directory("models").iterdir()
    for path in (
        settings.ensure_directory("cache") / "a",
        settings.ensure_directory("datasets") / ".a",
        job_directory / "a.part",
    ):
        path.write_text("temporary")
    (directory := tmp_path / "empty").mkdir()
    create_backup(settings, directory)
    assert {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()} == {
        "manifest.json",
        "nasmith.db",
        f"models/{job_directory.name}/1.checkpoint",
        f"datasets/first/{IMAGE_NAME}",
    }


def test_jobs_continue_after_a_restore_to_another_home_and_database(settings, tmp_path):
    original = Settings(home=tmp_path / "original")
    with run_master(original) as api:
        upload_job_id, external_job_id = api.add_job("first"), api.submit_job(trials=4)
        api.run_trials(external_job_id, count=2)
    create_backup(original, tmp_path / "backup")
    shutil.rmtree(original.home)
    assert restore_without_prompt(settings, tmp_path / "backup").replaced_directory is None
    with run_master(settings) as api:
        assert b"first" in api.http.get(f"/v1/jobs/{upload_job_id}/inputs/data").raise_for_status().content
        assert api.run_trials(external_job_id)["trials"] == {"completed": 4}
        new_job_id = api.submit_job()
        assert [job["id"] for job in api.get_json("jobs")["items"]] == [
            new_job_id,
            external_job_id,
            upload_job_id,
        ]


@pytest.mark.parametrize("revision", [REVISIONS[0], REVISIONS[-1]])
def test_old_schema_is_backed_up_unmigrated_and_upgraded_after_restore(revision, settings, tmp_path):
    original = Settings(home=tmp_path / "original")
    original.ensure_directory("models")
    with closing(sqlite3.connect(original.home / "nasmith.db")) as connection:
        connection.executescript((Path(__file__).parent / f"stored/{revision}.sql").read_text())
    expected = read_state(original)
    create_backup(original, tmp_path / "backup")
    assert read_state(original) == read_state(Settings(home=tmp_path / "backup")) == expected
    restore_without_prompt(settings, tmp_path / "backup")
    assert read_state(settings)["alembic_version"] == expected["alembic_version"]
    with run_master(settings) as api:
        assert len(api.get_json("jobs")["items"]) == len(expected["jobs"])
    assert REVISIONS[-1] in read_state(settings)["alembic_version"][0]


def test_backup_is_consistent_when_the_master_deletes_files_during_it(settings, tmp_path, monkeypatch):
    with run_master(settings) as api:
        deleted_job_id, copy_file = api.add_job("first"), files.copy_file
        api.add_job("second")

        def change_state_after_copy(source, target):
            checksum = copy_file(source, target)
            if source.parent.name == deleted_job_id:
                api.post(f"jobs/{deleted_job_id}/cancel").raise_for_status()
                api.http.delete(f"/v1/jobs/{deleted_job_id}").raise_for_status()
                api.http.delete("/v1/datasets/first").raise_for_status()
                api.add_job("third")
            return checksum

        monkeypatch.setattr(files, "copy_file", change_state_after_copy)
        create_backup(settings, tmp_path / "backup")
        monkeypatch.undo()
    expected = read_state(settings)
    restore_without_prompt(settings, tmp_path / "backup")
    assert read_state(settings) == expected
    assert not (tmp_path / f"backup/models/{deleted_job_id}/1.checkpoint").exists()


@SQLITE_ONLY
def test_backup_that_fails_verification_leaves_no_directory(settings, backup, tmp_path, monkeypatch):
    def truncate_copies(directory):
        next(directory.glob("models/*/*")).write_bytes(b"")

    monkeypatch.setattr(files, "sync_tree", truncate_copies)
    with pytest.raises(NasmithError, match=r"1\.checkpoint does not match its checksum"):
        create_backup(settings, tmp_path / "new/backup")
    assert not list((tmp_path / "new").iterdir())


def test_backup_fails_when_there_is_nothing_to_back_up(settings, tmp_path):
    for create_state in (
        lambda: None,
        settings.ensure_directory,
        lambda: JobStore(settings.database_url).close(),
    ):
        create_state()
        with pytest.raises(NasmithError, match="nothing to back up"):
            create_backup(settings, tmp_path / "backup")
    assert not (tmp_path / "backup").exists()


@SQLITE_ONLY
def test_backup_rejects_a_wrong_destination_or_state_directory(settings, backup, tmp_path):
    with pytest.raises(NasmithError, match="not an empty directory"):
        create_backup(settings, backup)
    with pytest.raises(NasmithError, match="part of the backup"):
        create_backup(settings, settings.home / "datasets/backup")
    with pytest.raises(NasmithError, match="set NASMITH_HOME"):
        create_backup(settings.model_copy(update={"home": tmp_path}), tmp_path / "new")


@SQLITE_ONLY
def test_malformed_record_is_backed_up_and_restored_unchanged(settings, backup, tmp_path):
    execute_sql(settings, "UPDATE jobs SET spec = '{truncated' WHERE serial = 1")
    expected = read_state(settings)
    create_backup(settings, tmp_path / "new")
    restore_without_prompt(settings, tmp_path / "new")
    assert read_state(settings) == expected


@SQLITE_ONLY
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("nasmith.db", b"", "nasmith.db does not match its checksum"),
        (f"datasets/first/{IMAGE_NAME}", None, "is missing"),
        ("manifest.json", None, "is not a backup"),
        ("manifest.json", b'{"format": 2}', "newer nasmith: format"),
        ("manifest.json", b'{"checksums": {"models/../../a": ""}}', "is not under models"),
    ],
    ids=range(5),
)
def test_restore_rejects_a_corrupt_backup(settings, backup, name, content, cause):
    expected = read_state(settings)
    (backup / name).unlink() if content is None else (backup / name).write_bytes(content)
    with pytest.raises(NasmithError, match=cause):
        restore_without_prompt(settings, backup)
    assert read_state(settings) == expected


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_restore_fails_while_a_master_holds_the_advisory_lock(settings, backup, tmp_path, monkeypatch):
    monkeypatch.setattr("nasmith_master.storage.advisory_lock.WAIT_SECONDS", 0.2)
    with run_master(settings), pytest.raises(NasmithError, match="a master is using") as raised:
        restore_without_prompt(settings.model_copy(update={"home": tmp_path / "other"}), backup)
    assert "unguarded" not in str(raised.value)


@SQLITE_ONLY
def test_restore_holds_the_service_lock(settings, backup):
    with pytest.raises(NasmithError, match="a restore or a service is already running"):
        restore_backup(settings, backup, confirm=lambda _: lock_state_directory(settings).__enter__())


@SQLITE_ONLY
def test_restore_keeps_a_corrupt_database_byte_for_byte(settings, backup):
    expected, path = read_state(settings), Path(get_database_url(settings).database)
    path.write_bytes(content := path.read_bytes()[:6000])
    replaced_directory = restore_without_prompt(settings, backup).replaced_directory
    assert read_state(settings) == expected
    assert (replaced_directory / "nasmith.db").read_bytes() == content
    assert (replaced_directory / "datasets/first" / IMAGE_NAME).exists()


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_restore_archives_unreadable_tables_and_leaves_unrelated_ones(settings, backup):
    expected = read_state(settings)
    execute_sql(settings, "UPDATE alembic_version SET version_num = '9999'; CREATE TABLE unrelated (a int)")
    schema = restore_without_prompt(settings, backup).replaced_schema
    assert read_state(settings) == expected
    with sa.create_engine(settings.database_url, poolclass=sa.NullPool).connect() as connection:
        assert connection.scalar(sa.text(f"SELECT count(*) FROM {schema}.jobs")) == 2
        assert sa.inspect(connection).has_table("unrelated")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_killed_restore_leaves_the_old_or_the_new_state(settings, backup):
    def kill_after_call(function):
        def wrapper(path, *args, **kwargs):
            path_existed, result = path.exists(), function(path, *args, **kwargs)
            if path_existed and next(call_counter) == kill_index:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        return wrapper

    backup_state, outcomes = read_state(settings), set()
    for kill_index in itertools.count():
        with run_master(settings) as api:
            api.add_job(f"upload{kill_index}")
        previous_state, call_counter = read_state(settings), itertools.count()
        if not (pid := os.fork()):
            try:
                Path.rename, Path.unlink = kill_after_call(Path.rename), kill_after_call(Path.unlink)
                files.sync_tree = kill_after_call(files.sync_tree)
                restore_without_prompt(settings, backup)
                os._exit(0)
            finally:
                os._exit(1)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        complete_pending_restore(settings)
        if is_restored := read_state(settings) != previous_state:
            assert read_state(settings) == backup_state
            manifest = verify_backup(max((settings.home / "replaced").iterdir()))
            assert manifest.job_count == len(previous_state["jobs"])
        outcomes.add((exit_code, is_restored))
        if exit_code != -signal.SIGKILL:
            break
    assert outcomes == {(-signal.SIGKILL, False), (-signal.SIGKILL, True), (0, True)}


@SQLITE_ONLY
def test_restore_command_asks_for_confirmation(settings, backup, monkeypatch, capsys):
    monkeypatch.setenv("NASMITH_HOME", str(settings.home))
    monkeypatch.setenv("NASMITH_DATABASE_URL", settings.database_url)
    monkeypatch.setattr("sys.stdin", io.StringIO("n\n\ny\n"))
    for _ in range(2):
        with pytest.raises(SystemExit, match="nothing was restored"):
            main(["restore", str(backup)])
    assert not (settings.home / "replaced").exists()
    main(["restore", str(backup), "--json"])
    assert verify_backup(Path(json.loads(capsys.readouterr().out)["replaced_directory"])).job_count == 2


def test_backup_command_rejects_a_remote_service(tmp_path, monkeypatch):
    monkeypatch.setenv("NASMITH_URL", "http://127.0.0.1:1")
    with pytest.raises(SystemExit, match="run it on the master's machine"):
        main(["backup", str(tmp_path)])
