"""Restricts a job's data to the data roots: the directories that the service may read."""

import os
from collections.abc import Sequence
from pathlib import Path

from nasmith.data.files import OutsideRootsError, format_roots, is_under_roots, normalize_name, scan_files
from nasmith.errors import DataError


def resolve_data_path(path: str, roots: Sequence[Path]) -> Path:
    """Return the real path of `path`, which is absolute or relative to one of `roots`.

    A path outside `roots` raises the same error whether or not it exists.
    """
    try:
        candidates = [Path(os.path.realpath(root / path)) for root in roots]
    except ValueError as error:
        raise DataError(f"{path!r} is not a valid path") from error
    if not (allowed_paths := [candidate for candidate in candidates if is_under_roots(candidate, roots)]):
        raise OutsideRootsError(normalize_name(path), roots)
    # Unlike Path.exists, os.path.exists does not raise for an overlong name or an inaccessible directory.
    if real_path := next(filter(os.path.exists, allowed_paths), None):
        return real_path
    raise DataError(f"{normalize_name(path)} was not found under the data roots ({format_roots(roots)})")


def is_dataset_under_roots(path: Path, roots: Sequence[Path]) -> bool:
    """Return whether the dataset at `path`, including the targets of its links, is under `roots`."""
    try:
        scan_files(path, roots)
    except OutsideRootsError:
        return False
    return True
