"""The manifest that a backup directory is verified against."""

import json
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Literal

from pydantic import BaseModel, ValidationError, field_validator

from nasmith.config import format_validation_errors
from nasmith.errors import NasmithError
from nasmith_master.backup.files import DATABASE_FILE, DIRECTORY_NAMES, MANIFEST_FILE, hash_file
from nasmith_master.backup.snapshot import count_rows, get_sqlite_url, open_snapshot


class Manifest(BaseModel):
    format: Literal[1] = 1
    created_at: datetime
    home: str
    """The state directory that was backed up. Jobs hold absolute paths of the uploads in it."""
    job_count: int
    checksums: dict[str, str]
    """The SHA-256 of each file, by its path relative to the backup directory."""

    @field_validator("checksums")
    @classmethod
    def _validate_paths(cls, checksums: dict[str, str]) -> dict[str, str]:
        for name in checksums.keys() - {DATABASE_FILE}:
            if name.partition("/")[0] not in DIRECTORY_NAMES or ".." in PurePosixPath(name).parts:
                raise ValueError(f"{name!r} is not under {' or '.join(DIRECTORY_NAMES)}")
        if DATABASE_FILE not in checksums:
            raise ValueError(f"{DATABASE_FILE} is not listed")
        return checksums


def write_manifest(directory: Path, home: Path, checksums: dict[str, str]) -> None:
    """Write a manifest of the database file in `directory` and of the files in `checksums`."""
    with open_snapshot(get_sqlite_url(directory / DATABASE_FILE)) as connection:
        job_count = count_rows(connection)["jobs"]
    checksums = {DATABASE_FILE: hash_file(directory / DATABASE_FILE), **checksums}
    now = datetime.now(UTC)
    manifest = Manifest(created_at=now, home=str(home), job_count=job_count, checksums=checksums)
    # Unlike pydantic's encoder, `json` accepts the surrogates in a file name that is not UTF-8.
    (directory / MANIFEST_FILE).write_text(json.dumps(dict(manifest), default=str, indent=1))


def verify_backup(directory: Path) -> Manifest:
    """Return the manifest in `directory`. Raises `NasmithError` unless every file matches it."""
    path = directory / MANIFEST_FILE
    if not path.is_file():
        raise NasmithError(f"{directory} is not a backup: it has no {MANIFEST_FILE}")
    try:
        manifest = Manifest.model_validate(json.loads(path.read_bytes()))
    except ValueError as error:
        cause = format_validation_errors(error.errors()) if isinstance(error, ValidationError) else error
        raise NasmithError(f"{path} is corrupt, or was written by a newer nasmith: {cause}") from error
    for name, checksum in manifest.checksums.items():
        if not (directory / name).is_file():
            raise NasmithError(f"the backup in {directory} is incomplete: {name} is missing")
        if hash_file(directory / name) != checksum:
            raise NasmithError(f"the backup in {directory} is corrupt: {name} does not match its checksum")
    return manifest
