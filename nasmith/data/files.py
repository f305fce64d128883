"""Lists and opens a dataset's files. All readers use this module, which enforces the data roots."""

import os
import re
import stat
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from nasmith.errors import DataError

MAX_FILES = 5_000_000
_MAX_DIRECTORY_VISITS = 16

# HEIC cannot be decoded. It is listed so that such files are reported as broken instead of ignored.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif"}
)
_PARQUET_SUFFIXES = frozenset({".parquet", ".pq"})
_ANNOTATION_SUFFIXES = frozenset({".json", ".txt", ".xml", ".yaml", ".yml", ".names", ".labels", ".csv"})
_LISTED_SUFFIXES = IMAGE_SUFFIXES | _PARQUET_SUFFIXES | _ANNOTATION_SUFFIXES
_SYSTEM_DIRECTORIES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}

StatSignature = tuple[int, int, int]
"""A file's size, modification time and change time."""


class OutsideRootsError(DataError):
    def __init__(self, name: str, roots: Sequence[Path]) -> None:
        super().__init__(f"{name} leads outside the data roots ({format_roots(roots)})")


@dataclass(frozen=True, slots=True)
class DataFile:
    """A file of a dataset, as it was when the dataset was listed."""

    parts: tuple[str, ...]
    """The components of its path relative to the dataset, as valid Unicode."""
    path: str
    """Its absolute path, with all symbolic links resolved."""
    stat_signature: StatSignature | None
    """None for a dangling link, a pipe or a device."""

    @property
    def name(self) -> str:
        return "/".join(self.parts)

    @property
    def stem(self) -> str:
        return self.parts[-1].rpartition(".")[0]

    @property
    def suffix(self) -> str:
        return get_suffix(self.parts[-1])

    @property
    def size(self) -> int:
        return self.stat_signature[0] if self.stat_signature else 0

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Open the file. Raises `OSError` if it is unreadable, and `DataError` if it has changed."""
        if self.stat_signature is None:
            raise OSError("it is a dangling link, a pipe or a device")
        # The flags guard against a link or a pipe that replaced the file after it was listed.
        with os.fdopen(os.open(self.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as stream:
            self._require_unchanged(stream)
            yield stream
            self._require_unchanged(stream)

    def read(self, max_bytes: int) -> bytes:
        """Return the file's content. Raises as `open` does, and `OSError` if it exceeds `max_bytes`."""
        if self.size > max_bytes:
            raise OSError(f"it is larger than the limit of {max_bytes >> 20:,} MiB")
        with self.open() as stream:
            return stream.read()

    def _require_unchanged(self, stream: BinaryIO) -> None:
        if _get_stat_signature(os.fstat(stream.fileno())) != self.stat_signature:
            raise DataError(f"{self.name} changed while the dataset was being read; try again")


def scan_files(
    path: Path, roots: Sequence[Path] | None = None, check_cancelled: Callable[[], None] = lambda: None
) -> list[DataFile]:
    """Return the images, Parquet files and annotations under `path`, in natural order, except hidden ones.

    Raises `OutsideRootsError` if `path` or a link under it leads outside `roots`, unless that is None.
    """
    real_path = _resolve_links(str(path), normalize_name(str(path)), roots)
    try:
        status = Path(real_path).stat()
        if stat.S_ISDIR(status.st_mode):
            files = _walk_tree(real_path, roots, check_cancelled)
            return sorted(files, key=lambda file: get_natural_sort_key(file.name))
    except OSError as error:
        raise DataError(f"cannot read {normalize_name(str(error.filename))}: {error.strerror}") from error
    # The Hugging Face cache stores a Parquet file under its hash, with no suffix.
    name = normalize_name(path.name) + ("" if path.suffix else ".parquet")
    return [DataFile((name,), real_path, _get_stat_signature(status))]


def select_images_and_tables(path: Path, files: Sequence[DataFile]) -> tuple[list[DataFile], list[DataFile]]:
    """Return the images and the Parquet files among `files`. The error for neither names `path`."""
    images = [file for file in files if file.suffix in IMAGE_SUFFIXES]
    tables = [file for file in files if file.suffix in _PARQUET_SUFFIXES]
    if not images and not tables:
        name = normalize_name(str(path))
        raise DataError(f"{name} holds no images and no Parquet files (an archive must be unpacked)")
    return images, tables


def _walk_tree(top: str, roots: Sequence[Path] | None, check_cancelled: Callable[[], None]) -> list[DataFile]:
    files: list[DataFile] = []
    visit_counts = Counter[str]()
    # Each item has a directory's relative path components, and the real paths from `top` down to it.
    pending: list[tuple[tuple[str, ...], tuple[str, ...]]] = [((), (top,))]
    while pending:
        parent_parts, ancestors = pending.pop()
        check_cancelled()
        with os.scandir(ancestors[-1]) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name in _SYSTEM_DIRECTORIES:
                    continue
                parts, is_link = (*parent_parts, normalize_name(entry.name)), entry.is_symlink()
                real_path = _resolve_links(entry.path, "/".join(parts), roots) if is_link else entry.path
                try:
                    status = os.lstat(real_path)
                except OSError:
                    status = None
                if status and stat.S_ISDIR(status.st_mode):
                    if is_link and any(Path(ancestor).is_relative_to(real_path) for ancestor in ancestors):
                        continue
                    # Links can create exponentially many paths to a directory without forming a cycle.
                    visit_counts[real_path] += 1
                    if visit_counts[real_path] > _MAX_DIRECTORY_VISITS:
                        raise DataError(f"too many symbolic links lead to the directory {'/'.join(parts)}")
                    pending.append((parts, (*ancestors, real_path)))
                elif get_suffix(entry.name) in _LISTED_SUFFIXES:
                    files.append(DataFile(parts, real_path, _get_stat_signature(status) if status else None))
                    if len(files) > MAX_FILES:
                        raise DataError(f"the dataset has more than the limit of {MAX_FILES:,} files")
    return files


def _resolve_links(path: str, display_name: str, roots: Sequence[Path] | None) -> str:
    real_path = os.path.realpath(path)
    if roots is not None and not is_under_roots(Path(real_path), roots):
        raise OutsideRootsError(display_name, roots)
    return real_path


def _get_stat_signature(status: os.stat_result) -> StatSignature | None:
    return (status.st_size, status.st_mtime_ns, status.st_ctime_ns) if stat.S_ISREG(status.st_mode) else None


def is_under_roots(real_path: Path, roots: Sequence[Path]) -> bool:
    """Return whether `real_path`, a result of `os.path.realpath`, is under one of `roots`."""
    # realpath stops resolving at a link cycle, so `cycle/../link` becomes `link`, which may point anywhere.
    is_resolved = os.path.realpath(real_path) == str(real_path)
    return is_resolved and any(real_path.is_relative_to(os.path.realpath(root)) for root in roots)


def format_roots(roots: Sequence[Path]) -> str:
    return ", ".join(map(str, roots)) or "there are none"


def get_suffix(name: str) -> str:
    """Return the lowercase suffix of the file `name`, including its dot."""
    _, dot, suffix = name.rpartition(".")
    return dot + suffix.lower()


def normalize_name(name: str) -> str:
    """Return the file `name` as valid Unicode in NFC form. macOS stores names in decomposed form."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def get_natural_sort_key(name: str) -> tuple[str, str]:
    """Return a sort key for `name` that ignores letter case and orders 2 before 10."""
    return re.sub(r"[0-9]+", lambda match: match[0].zfill(20), name.casefold()), name
