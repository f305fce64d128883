import io
import re
import shutil
import stat
import tarfile
import zipfile

import pytest

from nasmith.data.archive import compute_upload_name, pack_dataset, unpack_archive
from nasmith.errors import DataError
from nasmith.schemas.data import NAME_PATTERN, NAMED_DATASETS
from tests.data.samples import (
    create_id_png,
    get_image_ids,
    prepare_dataset,
    write_file,
    write_image_tree,
    write_table,
)


def unpack_upload(directory, content, **limits):
    write_file(directory / "upload", content)
    unpack_archive(
        directory / "upload", directory / "store/copy", **{"max_bytes": 10**6, "max_files": 50, **limits}
    )
    return directory / "store/copy"


def create_tar(*names, member_type=tarfile.REGTYPE, size=0, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as tar:
        for name in names:
            member = tarfile.TarInfo(name)
            member.type, member.size, member.linkname = member_type, size, "../elsewhere"
            tar.addfile(member, io.BytesIO(bytes(size)))
    return buffer.getvalue()


def create_zip(name, content=b"x", mode=0):
    buffer, member = io.BytesIO(), zipfile.ZipInfo(name)
    member.external_attr = mode << 16
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(member, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def get_contents(dataset):
    return dataset.summary.classes, [(get_image_ids(s), s.labels.tolist()) for s in dataset.splits.values()]


def test_pack_round_trip_preserves_image_directory(data_directory, tmp_path):
    write_image_tree(data_directory, {"猫": 6, "é" * 100: 6})
    write_file(tmp_path / "elsewhere.png", create_id_png(50))
    (data_directory / "猫/link.png").symlink_to(tmp_path / "elsewhere.png")
    (data_directory / "猫/dangling.png").symlink_to("nowhere")
    for unused in (".git/a.png", "notes.txt", "model.pt"):
        write_file(data_directory / unused, b"private")
    packed = b"".join(pack_dataset(data_directory))
    assert b"private" not in packed
    copy = prepare_dataset(unpack_upload(tmp_path, packed))
    assert get_contents(copy) == get_contents(prepare_dataset(data_directory))
    assert "猫/dangling.png" in copy.summary.repairs[0]


def test_pack_round_trip_preserves_parquet_file(tmp_path):
    write_table(tmp_path / "pets.parquet", [0, 1] * 5)
    copy = unpack_upload(tmp_path, b"".join(pack_dataset(tmp_path / "pets.parquet")))
    assert prepare_dataset(copy).summary == prepare_dataset(tmp_path / "pets.parquet").summary


def test_pack_streams_large_file_in_chunks(data_directory):
    write_file(data_directory / "train.parquet", bytes(5 * 2**20))
    assert max(map(len, pack_dataset(data_directory))) <= 2 * 2**20


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar", "xztar"])
def test_unpack_replaces_target_with_wrapped_archive(data_directory, tmp_path, archive_format):
    write_image_tree(data_directory, {"train/a": 5, "train/b": 5, "test/a": 2})
    archive = tmp_path / shutil.make_archive(tmp_path / "archive", archive_format, tmp_path, "data")
    write_file(tmp_path / "store/copy/old/0.png", create_id_png(99))
    assert get_contents(prepare_dataset(unpack_upload(tmp_path, archive.read_bytes()))) == get_contents(
        prepare_dataset(data_directory)
    )


def test_unpack_normalizes_windows_and_macos_zip_names(tmp_path):
    unflagged = create_zip("cafXX\\1.png").replace(b"cafXX", "café".encode())
    assert (unpack_upload(tmp_path, unflagged) / "café/1.png").read_bytes() == b"x"


INVALID_ARCHIVES = {
    "parent": (create_tar("fine", "a/../../escaped"), "leads outside"),
    "absolute": (create_tar("/dev/null/escaped"), "leads outside"),
    "zip parent": (create_zip("..\\escaped"), "leads outside"),
    "symlink": (create_tar("a", member_type=tarfile.SYMTYPE), "link or a device"),
    "hard link": (create_tar("a", member_type=tarfile.LNKTYPE), "link or a device"),
    "device": (create_tar("a", member_type=tarfile.CHRTYPE), "link or a device"),
    "zip symlink": (create_zip("a", mode=stat.S_IFLNK), "link or a device"),
    "bomb": (create_tar("a", "b", size=600_000, mode="w:gz"), "expands to more"),
    "zip bomb": (create_zip("a", bytes(10**6 + 1)), "expands to more"),
    "header bomb": (create_tar("a" * 100_000, mode="w:gz"), "invalid size"),
    "many files": (create_tar(*map(str, range(51))), "limit of 50"),
    "many directories": (create_tar(*map(str, range(51)), member_type=tarfile.DIRTYPE), "limit of 50"),
    "deep": (create_tar("a/" * 70 + "b"), "deep"),
    "file as directory": (create_tar("a", "a/b"), "cannot unpack"),
    "truncated in a member": (create_tar("a", size=5000)[:2000], "cannot unpack"),
    "truncated between members": (create_tar("a", "b")[:512], "truncated"),
    "truncated gzip": (create_tar("a", size=5000, mode="w:gz")[:40], "truncated|cannot unpack"),
    "empty": (create_tar(), "no files"),
    "no archive": (b"hello", "neither a tar nor a zip"),
}


@pytest.mark.parametrize(("content", "message"), INVALID_ARCHIVES.values(), ids=INVALID_ARCHIVES)
def test_unpack_rejects_invalid_archive_without_leftovers(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        unpack_upload(tmp_path, content)
    assert {path.name for path in tmp_path.rglob("*")} == {"upload", "store"}


@pytest.mark.parametrize(
    ("directory", "slug"), [("cifar10", "cifar10"), ("_Mes Café!", "mes-cafe"), ("猫", "data")]
)
def test_upload_name_is_valid_and_tracks_file_changes(tmp_path, directory, slug):
    write_image_tree(tmp_path / directory, {"a": 1})
    name = compute_upload_name(tmp_path / directory)
    assert re.fullmatch(NAME_PATTERN, name) and name.startswith(f"{slug}-") and name not in NAMED_DATASETS
    write_file(tmp_path / directory / ".DS_Store", b"")
    assert compute_upload_name(tmp_path / directory) == name
    write_file(tmp_path / directory / "a/0.png", create_id_png(0, (30, 30)))
    assert compute_upload_name(tmp_path / directory) != name
