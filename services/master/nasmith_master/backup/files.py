"""Names, lists, copies, hashes and flushes the files of a backup."""

import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

MANIFEST_FILE = "manifest.json"
DATABASE_FILE = "nasmith.db"
DIRECTORY_NAMES = ("models", "datasets")
"""The parts of the state directory that a backup holds, under the same names."""


def list_entries(home: Path) -> list[str]:
    """Return the model files and upload directories in `home` as relative paths, without partial ones."""
    models = [path for directory in _list_directory(home / "models") for path in _list_directory(directory)]
    paths = [path for path in models if path.suffix != ".part"] + _list_directory(home / "datasets")
    return [str(path.relative_to(home)) for path in paths]


def _list_directory(directory: Path) -> list[Path]:
    """Return the entries that are not hidden. Unlike `Path.glob`, raises if `directory` is unreadable."""
    try:
        return sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []


def walk_files(root: Path, names: Iterable[str]) -> Iterator[str]:
    """Yield the files at or under `names`, relative to `root`. An unreadable directory raises `OSError`."""
    for name in names:
        if (root / name).is_dir():
            yield from walk_files(root, [f"{name}/{child.name}" for child in (root / name).iterdir()])
        else:
            yield name


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def copy_file(source: Path, target: Path) -> str:
    """Copy `source` to `target`, and return the SHA-256 of the bytes that were read."""
    digest = hashlib.sha256()
    with source.open("rb") as reader:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as writer:
            while block := reader.read(2**20):
                digest.update(block)
                writer.write(block)
    return digest.hexdigest()


def sync_paths(*paths: Path) -> None:
    """Flush files, or the entries of directories, to disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def sync_tree(directory: Path) -> None:
    sync_paths(*directory.rglob("*"), directory)


def remove_tree(path: Path) -> None:
    """Remove the file or directory `path`, if it exists."""
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


@contextmanager
def create_staging_directory(path: Path) -> Iterator[Path]:
    """Yield `path` as an empty private directory, which is removed on exit unless it was renamed."""
    remove_tree(path)  # left by a process that was killed
    path.mkdir(mode=0o700, parents=True)
    try:
        yield path
    finally:
        remove_tree(path)
