"""Restores a backup, and keeps the state that it replaces."""

import logging
import os
import shutil
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from nasmith.errors import NasmithError
from nasmith.launcher.service import lock_state_directory
from nasmith.settings import Settings
from nasmith.utils.process import GRACE_SECONDS
from nasmith_master.backup import files, journal, snapshot
from nasmith_master.backup.files import DATABASE_FILE, DIRECTORY_NAMES, MANIFEST_FILE
from nasmith_master.backup.manifest import Manifest, verify_backup, write_manifest
from nasmith_master.storage.engine import describe_error, get_database_url
from nasmith_master.storage.migrations import get_revision, validate_revision

log = logging.getLogger(__name__)


class RestoreResult(NamedTuple):
    manifest: Manifest
    replaced_directory: Path | None
    """Holds the replaced state, as a backup if it was readable. None if there was no state."""
    replaced_schema: str | None
    """The PostgreSQL schema that holds the replaced tables, if they could not be copied."""


def restore_backup(settings: Settings, directory: Path, confirm: Callable[[Manifest], None]) -> RestoreResult:
    """Replace the state with the backup in `directory`. `confirm` runs first, and raises to cancel."""
    home, url = settings.home, get_database_url(settings)
    manifest = verify_backup(directory)
    with snapshot.open_snapshot(snapshot.get_sqlite_url(directory / DATABASE_FILE)) as connection:
        validate_revision(get_revision(connection))
    with lock_state_directory(settings, timeout=GRACE_SECONDS), journal.get_backup_lock(home):
        journal.complete_pending_restore(settings)
        _validate_destination(home, url)
        with journal.lock_database(url):
            confirm(manifest)
            with files.create_staging_directory(home / journal.STAGING_DIRECTORY) as staging:
                _stage_backup(directory, manifest, staging, home)
                name = f"{datetime.now(UTC):%Y%m%d_%H%M%S_%f}"
                is_saved = _save_current_state(home, url, staging / journal.REPLACED_DIRECTORY)
                schema, database = None if is_saved else f"replaced_{name}", snapshot.describe_url(url)
                record = journal.Journal(database=database, replaced_name=name, archive_schema=schema)
                journal.commit_restore(home, url, record)
    replaced = home / journal.REPLACED_DIRECTORY / name
    return RestoreResult(manifest, replaced if replaced.exists() else None, schema)


def _validate_destination(home: Path, url: sa.URL) -> None:
    """Raise `NasmithError` if a step after the commit point would fail on `home` or `url`."""
    for name in DIRECTORY_NAMES:
        if os.path.ismount(home / name):
            raise NasmithError(f"{home / name} is a mount point, which a restore cannot move")
    if (path := snapshot.get_sqlite_path(url)) and (path.is_dir() or not os.access(path.parent, os.W_OK)):
        raise NasmithError(f"cannot write the database file {path}")


def _stage_backup(directory: Path, manifest: Manifest, staging: Path, home: Path) -> None:
    for name in DIRECTORY_NAMES:
        (staging / name).mkdir(mode=0o700)
    for name, checksum in manifest.checksums.items():
        if files.copy_file(directory / name, staging / name) != checksum:
            raise NasmithError(f"{directory / name} changed after it was verified")
    snapshot.relocate_uploads(staging / DATABASE_FILE, Path(manifest.home, "datasets"), home / "datasets")


def _save_current_state(home: Path, url: sa.URL, directory: Path) -> bool:
    """Write the database and a manifest to `directory`, to which the commit then moves the files.

    An unreadable SQLite database is copied byte for byte. Returns False for unreadable PostgreSQL tables.
    """
    directory.mkdir(mode=0o700)
    path = snapshot.get_sqlite_path(url)
    try:
        if not path or path.exists():
            with snapshot.open_snapshot(url) as connection:
                if not path and not snapshot.count_rows(connection):
                    return True
                snapshot.write_sqlite_copy(connection, directory / DATABASE_FILE)
            names = files.walk_files(home, files.list_entries(home))
            write_manifest(directory, home, {name: files.hash_file(home / name) for name in names})
            return True
    except Exception as error:  # a corrupt value raises whatever its column's type does
        log.warning("cannot back up the current state, so it is kept unchanged: %s", describe_error(error))
        for name in (MANIFEST_FILE, DATABASE_FILE):
            (directory / name).unlink(missing_ok=True)
    for suffix in journal.SQLITE_SUFFIXES if path else ():
        if Path(f"{path}{suffix}").exists():
            shutil.copyfile(f"{path}{suffix}", directory / f"{DATABASE_FILE}{suffix}")
    return path is not None
