"""Packs a dataset for upload, and extracts untrusted archives."""

import hashlib
import io
import lzma
import os
import re
import stat
import sys
import tarfile
import tempfile
import unicodedata
import zipfile
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import IO

from nasmith.data.files import MAX_FILES, DataFile, normalize_name, scan_files, select_images_and_tables
from nasmith.errors import DataError

_CHUNK_BYTES = 2**20
_MAX_DEPTH = 64
_ZIP_UTF8_FLAG = 0x800
_FORMAT_ERRORS = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError)

_Members = Generator[tuple[str, IO[bytes] | None], None, None]
"""Each archive member's name and content. The content of a directory is None."""


def compute_upload_name(path: Path) -> str:
    """Return a name for the dataset at `path`, which changes only when one of its files does."""
    listing = "".join(f"{file.name}\0{file.stat_signature}\0" for file in _list_required_files(path))
    ascii_name = unicodedata.normalize("NFKD", path.resolve().stem).encode("ascii", "ignore").decode()
    slug = "-".join(re.findall(r"[a-z0-9]+", ascii_name.lower()))[:40].rstrip("-")
    return f"{slug or 'data'}-{hashlib.sha256(listing.encode()).hexdigest()[:12]}"


def compute_listing_version(files: Sequence[DataFile]) -> str:
    """Hash the names, sizes and modification times of `files`. Every machine that mounts them agrees."""
    listing = "".join(f"{file.name}\0{file.stat_signature and file.stat_signature[:2]}\0" for file in files)
    return hashlib.sha256(listing.encode()).hexdigest()


def pack_dataset(path: Path) -> Iterator[bytes]:
    """Stream a tar archive of the dataset at `path`. Listing errors are raised before the first chunk."""
    return stream_tar(_list_required_files(path))


def stream_tar(files: Sequence[DataFile]) -> Iterator[bytes]:
    """Yield an uncompressed tar archive of `files`, in chunks of about `_CHUNK_BYTES`."""
    buffer = bytearray()
    for chunk in chain.from_iterable(map(_stream_tar_member, files)):
        buffer += chunk
        if len(buffer) >= _CHUNK_BYTES:
            yield bytes(buffer)
            buffer.clear()
    yield bytes(buffer) + bytes(2 * tarfile.BLOCKSIZE)


def _list_required_files(path: Path) -> list[DataFile]:
    """Return the files under `path` that a format reader uses."""
    # The readers import NumPy and Pillow, which extracting an archive does not need.
    from nasmith.data.formats.detection import find_annotations
    from nasmith.data.formats.mask_pairs import find_masks
    from nasmith.data.formats.multitask import MANIFEST_NAME
    from nasmith.data.formats.segmentation import find_list_files

    files = scan_files(path)
    images, tables = select_images_and_tables(path, files)
    annotations = find_annotations(files)
    texts = (annotations.files if annotations else []) + (
        find_list_files(files) if find_masks(images) else []
    )
    texts += [file for file in files if file.parts[-1].lower() == MANIFEST_NAME]
    return images + tables + list(dict.fromkeys(texts))


def _stream_tar_member(file: DataFile) -> Iterator[bytes]:
    header = tarfile.TarInfo(file.name)
    with ExitStack() as stack:
        try:
            stream = stack.enter_context(file.open())
        except OSError:
            # An unreadable file is sent empty, so that the receiver also skips and reports it.
            yield header.tobuf()
            return
        header.size = file.size
        yield header.tobuf()
        yield from iter(lambda: stream.read(_CHUNK_BYTES), b"")
    yield bytes(-header.size % tarfile.BLOCKSIZE)


def unpack_archive(archive: Path, target: Path, *, max_bytes: int, max_files: int) -> None:
    """Replace the directory `target` with the contents of `archive`: a tar, compressed tar or zip file.

    Raises `DataError` and leaves `target` unchanged if the archive is invalid or unsafe, or if its
    contents exceed `max_bytes` or `max_files`.
    """
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unpack-", dir=target.parent) as temporary_directory:
            staging_directory = Path(temporary_directory, "new")
            staging_directory.mkdir()
            with closing(_read_members(archive)) as members:
                _extract_members(members, staging_directory, max_bytes, max_files)
            with suppress(FileNotFoundError):
                target.rename(Path(temporary_directory, "old"))
            staging_directory.rename(target)
    # zipfile raises RuntimeError for an encrypted member or an unknown compression method.
    except (OSError, RuntimeError, *_FORMAT_ERRORS) as error:
        raise DataError(f"cannot unpack the archive: {getattr(error, 'strerror', None) or error}") from error


def unpack_stream(chunks: Iterator[bytes], directory: Path) -> None:
    """Extract the `chunks` of `stream_tar` into `directory` as they arrive, without storing the archive."""
    with tarfile.open(fileobj=_ChunkReader(chunks), mode="r|", tarinfo=_BoundedTarInfo) as tar:
        _extract_members(_read_tar_members(tar), directory, sys.maxsize, MAX_FILES)


class _ChunkReader(io.BytesIO):
    """A file object over an iterator of chunks."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks

    def read(self, size: int | None = -1) -> bytes:
        while not (block := super().read(size)) and (chunk := next(self._chunks, None)) is not None:
            super().__init__(chunk)
        return block


def _extract_members(members: _Members, directory: Path, max_bytes: int, max_files: int) -> None:
    byte_count = file_count = 0
    parents: set[PurePosixPath] = set()
    for member_count, (name, content) in enumerate(members, 1):
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts:
            raise DataError(f"the archive member {normalize_name(name)} leads outside the target directory")
        if len(path.parts) > _MAX_DEPTH:
            raise DataError(f"the archive nests directories more than {_MAX_DEPTH} levels deep")
        file_count += content is not None
        parents.update(path.parents[:-1])
        # Directories are limited separately, because empty ones also cost time and inodes.
        if max(file_count, member_count - file_count, len(parents)) > max_files:
            raise DataError(f"the archive contains more than the limit of {max_files:,} files or directories")
        if content is None:
            continue
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        with content, (directory / path).open("wb") as output:
            # Count the extracted bytes, because the sizes that an archive declares may be false.
            while chunk := content.read(_CHUNK_BYTES):
                byte_count += len(chunk)
                if byte_count > max_bytes:
                    raise DataError(f"the archive expands to more than the limit of {max_bytes:,} bytes")
                output.write(chunk)
    if not file_count:
        raise DataError("the archive contains no files")


def _read_members(archive: Path) -> _Members:
    try:
        return _read_tar_members(tarfile.open(archive, tarinfo=_BoundedTarInfo))
    except tarfile.ReadError as error:
        if zipfile.is_zipfile(archive):
            return _read_zip_members(archive)
        raise DataError("the upload is neither a tar nor a zip archive, or is truncated") from error


class _BoundedTarInfo(tarfile.TarInfo):
    """Limits the size of members other than regular files: tarfile reads extended headers into memory."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if self.size < 0 or (not self.isreg() and self.size > 2**16):
            raise DataError(f"the archive has a header with an invalid size of {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc, no-any-return]


def _read_tar_members(tar: tarfile.TarFile) -> _Members:
    with tar:
        for member in tar:
            _validate_member_type(member.name, is_supported=member.isreg() or member.isdir())
            yield member.name, tar.extractfile(member)
        # tarfile does not detect truncation between members. A complete archive has a second zero block.
        if tar.fileobj is None or tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise DataError("the archive is truncated or corrupt")


def _read_zip_members(archive: Path) -> _Members:
    with zipfile.ZipFile(archive) as zip_file:
        for member in zip_file.infolist():
            # macOS writes UTF-8 names without flagging them, and PowerShell writes backslashes.
            raw_name = member.orig_filename.encode("utf-8" if member.flag_bits & _ZIP_UTF8_FLAG else "cp437")
            name = normalize_name(os.fsdecode(raw_name.replace(b"\\", b"/")))
            file_type = stat.S_IFMT(member.external_attr >> 16)
            _validate_member_type(name, is_supported=file_type in (0, stat.S_IFREG, stat.S_IFDIR))
            yield name, None if name.endswith("/") else zip_file.open(member)


def _validate_member_type(name: str, *, is_supported: bool) -> None:
    if not is_supported:
        raise DataError(f"the archive member {normalize_name(name)} is a link or a device, not a file")
