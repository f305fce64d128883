"""A size-limited disk cache of prepared datasets and derived data, which several processes share.

An entry is written as `KEY.partial` under the lock `KEY.lock`, and published by an atomic rename. Readers
take no lock: a dataset that is evicted while in use stays memory-mapped.
"""

import os
import re
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Generic, TypeVar

from filelock import FileLock, Timeout

from nasmith.errors import DiskError

EntryT = TypeVar("EntryT")


def acquire_file_lock(path: Path, check_cancelled: Callable[[], None]) -> AbstractContextManager[object]:
    """Acquire the file lock `path`, and return a context manager that releases it.

    `check_cancelled` is called periodically while another process holds the lock.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with suppress(Timeout):
            return FileLock(path).acquire(timeout=0.2)
        check_cancelled()


class DiskCache(Generic[EntryT]):
    """Stores each entry as a directory under `root`.

    `load_entry` reads such a directory, and returns None if it is missing or corrupt.
    """

    def __init__(self, root: Path, load_entry: Callable[[Path], EntryT | None]) -> None:
        self._directory, self._load_entry = root / "prepared", load_entry

    def open(self, key: str) -> EntryT | None:
        """Return the entry `key` and mark it as recently used, or return None on a cache miss."""
        entry = self._load_entry(self._directory / key) if re.fullmatch(r"[0-9a-f]+", key) else None
        if entry:
            with suppress(OSError):
                os.utime(self._directory / key)
        return entry

    def build(self, key: str, write: Callable[[Path], None], check_cancelled: Callable[[], None]) -> EntryT:
        """Return the entry `key`. If it is still missing under the lock, `write` fills its directory."""
        directory, staging_directory = self._directory / key, self._directory / f"{key}.partial"
        try:
            with acquire_file_lock(directory.with_suffix(".lock"), check_cancelled):
                if entry := self.open(key):
                    return entry
                for stale_directory in (directory, staging_directory):
                    shutil.rmtree(stale_directory, ignore_errors=True)
                try:
                    staging_directory.mkdir()
                    write(staging_directory)
                    for path in staging_directory.iterdir():
                        with path.open("rb") as file:
                            os.fsync(file.fileno())
                    staging_directory.rename(directory)
                finally:
                    shutil.rmtree(staging_directory, ignore_errors=True)
                if entry := self.open(key):
                    return entry
                raise OSError(f"the new entry {key} cannot be read back")
        except OSError as error:
            reason = error.strerror or error
            raise DiskError(f"cannot write to the data cache {self._directory}: {reason}") from error

    def reserve_space(self, required_bytes: int, max_bytes: int) -> None:
        """Evict the least recently used entries until `required_bytes` more fit within `max_bytes`.

        Raises `DiskError` if the disk then has less than `required_bytes` free.
        """
        for directory in self._directory.glob("*.partial"):
            self._remove_entry(directory)
        entries = []
        for directory in self._directory.iterdir():
            with suppress(FileNotFoundError, NotADirectoryError):
                size = sum(file.stat().st_size for file in directory.iterdir())
                entries.append((directory.stat().st_mtime_ns, size, directory))
        excess_bytes = required_bytes + sum(size for _, size, _ in entries) - max_bytes
        for _, size, directory in sorted(entries):
            if excess_bytes > 0 and self._remove_entry(directory):
                excess_bytes -= size
        if required_bytes > (free_bytes := shutil.disk_usage(self._directory).free):
            raise DiskError(
                f"the data needs {required_bytes / 2**20:,.0f} MiB, but the disk of {self._directory} has "
                f"{free_bytes / 2**20:,.0f} MiB free; make space or set a smaller `size`"
            )

    def _remove_entry(self, directory: Path) -> bool:
        """Remove `directory` and return True, unless a running process holds its lock."""
        with suppress(Timeout), FileLock(directory.with_suffix(".lock"), timeout=0):
            shutil.rmtree(directory, ignore_errors=True)
            return True
        return False
