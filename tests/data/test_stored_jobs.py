"""A worker rebuilds a stored job's dataset with the splits that the job started with."""

import shutil
from types import SimpleNamespace

import pytest

from nasmith.data import archive
from nasmith.data.files import scan_files
from nasmith.data.prepare import check_dataset
from nasmith.schemas.job_spec import JobSpec
from nasmith_worker.input_cache import DataChangedError, InputCache
from tests.data.samples import get_image_ids, write_file

# What cache version 1 produced for the `spec` fixture.
STORED_FINGERPRINT = "bf49864794bf6a2f1b7e0c73a4d0fb87"
STORED_SPLITS = [[8, 1, 9, 1, 0, 11, 4, 6, 0, 10, 5, 8, 2, 9, 7, 4], [5, 10, 11, 3, 6, 3, 2, 7], [4, 8, 0]]


@pytest.fixture
def spec(data_directory):
    """Pairs of images with equal pixels, in PPM so that the file bytes depend on no encoder."""
    for index in range(24):
        header = b"P6 8 8 255\n" if index % 2 or index < 4 else b"P6\n8 8\n255\n"
        for split in ("train", "test") if index % 8 == 0 else ("train",):
            write_file(
                data_directory / split / "ab"[index // 12] / f"{index}.ppm",
                header + bytes([index // 2, 0, 0]) * 64,
            )
    return JobSpec(data={"path": str(data_directory), "val_fraction": 0.3})


@pytest.fixture(params=["mounted", "streamed"])
def load_dataset(request, spec, data_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("NASMITH_HOME", str(tmp_path / "node"))
    client = SimpleNamespace(
        is_loopback=request.param == "mounted",
        get_input_version=lambda *_: archive.compute_listing_version(scan_files(data_directory, None)),
        stream_input=lambda *_: archive.pack_dataset(data_directory),
    )
    data_roots = [str(data_directory if client.is_loopback else tmp_path / "node")]

    def load_dataset(fingerprint):
        summary = fingerprint and SimpleNamespace(fingerprint=fingerprint)
        job = SimpleNamespace(id="job", spec=spec, data=summary, data_roots=data_roots)
        return InputCache(client).load(job, lambda _: None)

    return load_dataset


def test_stored_job_keeps_splits_of_its_cache_version(load_dataset, spec, tmp_path):
    for _ in range(2):
        stored, new = load_dataset(STORED_FINGERPRINT), load_dataset(None)
        assert stored.summary.fingerprint == STORED_FINGERPRINT
        assert [get_image_ids(split) for split in stored.splits.values()] == STORED_SPLITS
        assert new.summary == check_dataset(spec.data, cache=tmp_path) != stored.summary
        train, val, test = (set(get_image_ids(split)) for split in new.splits.values())
        assert len(train) + len(val) + len(test) == 12
        shutil.rmtree(tmp_path / "node")
    assert load_dataset(new.summary.fingerprint).summary == new.summary


def test_changed_data_raises_data_changed_error(load_dataset, data_directory):
    (data_directory / "train/a/1.ppm").unlink()
    with pytest.raises(DataChangedError, match="the data has changed since the job started"):
        load_dataset(STORED_FINGERPRINT)
