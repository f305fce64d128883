"""Makes a restore atomic.

A restore prepares the new state in a staging directory, and commits by renaming that to `PENDING_DIRECTORY`.
Every later step can be repeated, so the next master, backup or restore completes an interrupted one.
"""

import logging
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

import sqlalchemy as sa
from filelock import FileLock
from pydantic import BaseModel

from nasmith.errors import NasmithError
from nasmith.settings import Settings
from nasmith_master.backup import files, snapshot
from nasmith_master.backup.files import DATABASE_FILE, DIRECTORY_NAMES
from nasmith_master.storage.advisory_lock import AdvisoryLock, DatabaseLockedError
from nasmith_master.storage.engine import get_database_url

log = logging.getLogger(__name__)

STAGING_DIRECTORY = "restore.partial"
PENDING_DIRECTORY = "restore.pending"
REPLACED_DIRECTORY = "replaced"
JOURNAL_FILE = "journal.json"
SQLITE_SUFFIXES = ("", "-wal", "-shm", "-journal")


class Journal(BaseModel):
    database: str
    """The database to replace, as `describe_url` gives it."""
    replaced_name: str
    """The subdirectory of `REPLACED_DIRECTORY` that receives the replaced state."""
    archive_schema: str | None = None
    """The PostgreSQL schema that receives the replaced tables, if they could not be copied."""


def get_backup_lock(home: Path) -> FileLock:
    """Return the reentrant lock that serializes the backups and restores of `home`."""
    return FileLock(home / "backup.lock", is_singleton=True)


@contextmanager
def lock_database(url: sa.URL) -> Iterator[None]:
    """Hold the master's advisory lock, if `url` names a PostgreSQL database."""
    try:
        lock = nullcontext() if snapshot.get_sqlite_path(url) else closing(AdvisoryLock(url))
    except DatabaseLockedError as error:
        raise NasmithError(f"a master is using {snapshot.describe_url(url)}; stop it first") from error
    with lock:
        yield


def commit_restore(home: Path, url: sa.URL, journal: Journal) -> None:
    """Replace the state with the staged one. The caller holds the locks of `home` and `url`."""
    staging, pending = home / STAGING_DIRECTORY, home / PENDING_DIRECTORY
    (staging / JOURNAL_FILE).write_text(journal.model_dump_json())
    files.sync_tree(staging)
    if snapshot.get_sqlite_path(url):
        staging.rename(pending)
    else:
        # The rows are loaded before the commit point, so nothing changes if the server rejects them.
        with snapshot.open_transaction(url) as connection:
            snapshot.replace_tables(connection, staging / DATABASE_FILE, journal.archive_schema)
            staging.rename(pending)
            files.sync_paths(home)
        (pending / DATABASE_FILE).unlink()
    _apply_journal(home, url, journal)


def complete_pending_restore(settings: Settings) -> None:
    """Complete a restore that was interrupted after its commit point, if there is one."""
    path, url = settings.home / PENDING_DIRECTORY / JOURNAL_FILE, get_database_url(settings)
    if not path.exists():  # without the lock, which a running backup holds
        return
    with get_backup_lock(settings.home):
        if not path.exists():
            return
        journal = Journal.model_validate_json(path.read_bytes())
        if journal.database != snapshot.describe_url(url):
            raise NasmithError(
                f"a restore into {journal.database} was interrupted; "
                "set NASMITH_DATABASE_URL to that database to complete it"
            )
        with lock_database(url):
            _apply_journal(settings.home, url, journal)
        replaced = settings.home / REPLACED_DIRECTORY / journal.replaced_name
        log.warning("completed an interrupted restore; any state that it replaced is in %s", replaced)


def _apply_journal(home: Path, url: sa.URL, journal: Journal) -> None:
    pending = home / PENDING_DIRECTORY
    replaced = pending / REPLACED_DIRECTORY
    files.sync_paths(home)
    if (pending / DATABASE_FILE).exists():
        _install_database(pending / DATABASE_FILE, url, journal)
        (pending / DATABASE_FILE).unlink()
    for name in DIRECTORY_NAMES:
        if (pending / name).exists():
            if (home / name).exists() or (home / name).is_symlink():
                (home / name).rename(replaced / name)
            (pending / name).rename(home / name)
    if replaced.exists() and any(replaced.iterdir()):
        (home / REPLACED_DIRECTORY).mkdir(exist_ok=True)
        replaced = replaced.rename(home / REPLACED_DIRECTORY / journal.replaced_name)
        files.sync_paths(replaced, replaced.parent)
    files.sync_paths(pending, home)
    files.remove_tree(pending.rename(home / STAGING_DIRECTORY))
    files.sync_paths(home)


def _install_database(staged_path: Path, url: sa.URL, journal: Journal) -> None:
    if path := snapshot.get_sqlite_path(url):
        for suffix in SQLITE_SUFFIXES:  # a stale write-ahead log would be replayed over the new file
            Path(f"{path}{suffix}").unlink(missing_ok=True)
        shutil.copyfile(staged_path, path)
        files.sync_paths(path, path.parent)
    else:
        with snapshot.open_transaction(url) as connection:
            snapshot.replace_tables(connection, staged_path, journal.archive_schema)
