"""Creates a backup, whether or not a service is running."""

from pathlib import Path

import sqlalchemy as sa

from nasmith.errors import NasmithError
from nasmith.settings import Settings
from nasmith_master.backup import files, snapshot
from nasmith_master.backup.journal import complete_pending_restore, get_backup_lock
from nasmith_master.backup.manifest import Manifest, verify_backup, write_manifest
from nasmith_master.storage.engine import get_database_url
from nasmith_master.storage.migrations import get_revision

MAX_ATTEMPT_COUNT = 20


def create_backup(settings: Settings, directory: Path) -> Manifest:
    """Write a verified backup, and then rename it to `directory`, which must be empty or missing."""
    home, url, directory = settings.home, get_database_url(settings), directory.resolve()
    _validate_destination(directory, home)
    if not home.is_dir():
        raise NasmithError(f"nothing to back up: the state directory {home} (NASMITH_HOME) does not exist")
    with get_backup_lock(home):
        complete_pending_restore(settings)
        _validate_source(home, url)
        with files.create_staging_directory(directory.with_name(f".{directory.name}.partial")) as staging:
            write_manifest(staging, home, _copy_state(home, url, staging))
            files.sync_tree(staging)
            manifest = verify_backup(staging)
            staging.rename(directory)
            files.sync_paths(directory.parent)
    return manifest


def _validate_destination(directory: Path, home: Path) -> None:
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise NasmithError(f"{directory} exists and is not an empty directory")
    if directory.is_mount() or directory == Path.cwd():  # neither can be replaced by a rename
        raise NasmithError(f"{directory} is a mount point or the working directory; name a subdirectory")
    for name in files.DIRECTORY_NAMES:
        if directory.is_relative_to((home / name).resolve()):
            raise NasmithError(f"{directory} is inside {home / name}, which is part of the backup")


def _validate_source(home: Path, url: sa.URL) -> None:
    if (path := snapshot.get_sqlite_path(url)) and not path.is_file():
        raise NasmithError(f"nothing to back up: there is no database at {path}")
    with snapshot.open_snapshot(url) as connection:
        job_count = snapshot.count_rows(connection).get("jobs")
    if not job_count and not files.list_entries(home):
        database = snapshot.describe_url(url)
        raise NasmithError(f"nothing to back up: {database} has no jobs, and {home} has no files")
    if not (home / "models").is_dir():  # every master creates it
        raise NasmithError(f"{home}/models does not exist; set NASMITH_HOME to the master's state directory")


def _copy_state(home: Path, url: sa.URL, staging: Path) -> dict[str, str]:
    """Copy a snapshot of the database and the files that existed at that time. Returns their checksums.

    The master adds, replaces and deletes each entry atomically. If it deletes one that has yet to be
    copied, the next attempt takes a new snapshot and copies only the entries that have changed.
    A checkpoint may be newer than the snapshot, as it may be newer than the database after a crash.
    """
    copier = _EntryCopier(home, staging)
    for _ in range(MAX_ATTEMPT_COUNT):
        with snapshot.open_snapshot(url) as connection:
            entries = files.list_entries(home)
            get_revision(connection)  # the first query fixes the snapshot
            if files.list_entries(home) != entries:
                continue
            snapshot.write_sqlite_copy(connection, staging / files.DATABASE_FILE)
        try:
            return copier.copy_entries(entries)
        except FileNotFoundError:
            if files.list_entries(home) == entries:
                raise
    raise NasmithError(f"the files in {home} changed during each of {MAX_ATTEMPT_COUNT} copy attempts")


class _EntryCopier:
    """Copies model files and upload directories from `home` to `staging`, each version once."""

    def __init__(self, home: Path, staging: Path) -> None:
        self._home, self._staging = home, staging
        self._versions: dict[str, tuple[int, int]] = {}
        self._checksums: dict[str, dict[str, str]] = {}

    def copy_entries(self, entries: list[str]) -> dict[str, str]:
        """Make `staging` hold exactly `entries`, and return the checksum of each file."""
        for entry in self._checksums.keys() - set(entries):
            self._remove_copy(entry)
        for entry in entries:
            # Repeats if the entry was replaced while it was being copied.
            while (version := self._get_version(entry)) != self._versions.get(entry):
                self._remove_copy(entry)
                checksums = self._checksums[entry] = {}
                for name in files.walk_files(self._home, [entry]):
                    checksums[name] = files.copy_file(self._home / name, self._staging / name)
                self._versions[entry] = version
                if entry in checksums:  # a single file was read through one descriptor, so it is consistent
                    break
        return {name: checksum for entry in entries for name, checksum in self._checksums[entry].items()}

    def _get_version(self, entry: str) -> tuple[int, int]:
        status = (self._home / entry).stat()
        return status.st_ino, status.st_mtime_ns

    def _remove_copy(self, entry: str) -> None:
        files.remove_tree(self._staging / entry)
        self._versions.pop(entry, None)
        self._checksums.pop(entry, None)
