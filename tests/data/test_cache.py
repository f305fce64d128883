import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from nasmith.data import prepare as prepare_module
from nasmith.data.prepare import check_dataset, open_cached_dataset, prepare
from nasmith.errors import DataError, TrialCancelledError
from nasmith.schemas.data import DataSpec
from tests.data.samples import (
    create_id_png,
    create_noise_image,
    encode_image,
    get_classes_by_id,
    prepare_dataset,
    write_file,
    write_image_tree,
)


@pytest.fixture
def spec(data_directory):
    write_image_tree(data_directory, {"a": 20, "b": 20})
    return DataSpec(path=str(data_directory))


def list_entries(cache):
    return {path.name for path in cache.glob("prepared/*") if path.is_dir()}


def test_check_matches_prepare_without_storing(spec, cache_directory):
    calls = []
    summary = check_dataset(spec, cache=cache_directory, progress=lambda *call: calls.append(call))
    assert not cache_directory.exists()
    assert summary == prepare(spec, cache=cache_directory).summary
    assert calls == sorted(calls) and calls[-1] == (40, 40)


def test_statistics_use_only_training_images(data_directory):
    for index in range(20):
        write_file(
            data_directory / "ab"[index % 2] / f"{index}.png",
            encode_image(create_noise_image(index, (64, 64, 3))),
        )
    dataset = prepare_dataset(data_directory)
    train = dataset.splits["train"].images / 255
    assert dataset.mean == pytest.approx(train.mean(axis=(0, 1, 2)))
    assert dataset.std == pytest.approx(train.std(axis=(0, 1, 2)))


def test_prepared_dataset_opens_without_source_and_ignores_writes(spec, data_directory, cache_directory):
    dataset = prepare(spec, cache=cache_directory)
    expected = get_classes_by_id(dataset)
    dataset.splits["train"].images[:] = 0
    shutil.rmtree(data_directory)
    assert get_classes_by_id(open_cached_dataset(cache_directory, dataset.summary.fingerprint)) == expected
    assert open_cached_dataset(cache_directory, "0" * 32) is None
    assert open_cached_dataset(cache_directory, f"../prepared/{dataset.summary.fingerprint}") is None


def test_fingerprint_depends_on_contents_and_settings(spec, data_directory, tmp_path):
    fingerprints = [prepare_dataset(data_directory).summary.fingerprint]
    assert (
        prepare_dataset(shutil.copytree(data_directory, tmp_path / "copy")).summary.fingerprint
        == fingerprints[0]
    )

    def has_new_fingerprint(**settings):
        fingerprints.append(prepare_dataset(data_directory, **settings).summary.fingerprint)
        return fingerprints[-1] not in fingerprints[:-1]

    assert (
        has_new_fingerprint(size=16)
        and has_new_fingerprint(split_seed=1)
        and has_new_fingerprint(val_fraction=0.2)
    )
    file = data_directory / "a/1.png"
    status = file.stat()
    file.write_bytes(next(png for png in map(create_id_png, range(100, 200)) if len(png) == status.st_size))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert has_new_fingerprint()
    file.rename(data_directory / "b/1.png")
    assert has_new_fingerprint()
    (data_directory / "b/1.png").unlink()
    assert has_new_fingerprint()


def test_prepare_caches_nothing_if_file_changes_while_reading(spec, data_directory, cache_directory):
    def modify_file(decoded_count, total_count):
        if list_entries(cache_directory):
            write_file(data_directory / "b/39.png", create_id_png(0, (30, 30)))

    with pytest.raises(DataError, match=r"b/39\.png changed"):
        prepare(spec, cache=cache_directory, progress=modify_file)
    assert not list_entries(cache_directory)


def test_cancellation_leaves_no_entry_or_thread(spec, cache_directory, tmp_path):
    calls, thread_count = [], threading.active_count()
    prepare(spec, cache=tmp_path / "other", progress=lambda *call: calls.append(call))
    for call_count in [*range(1, len(calls), 7), len(calls)]:
        remaining_calls = list(range(call_count))

        def cancel_at_last_call(decoded_count, total_count, remaining_calls=remaining_calls):
            if not remaining_calls.pop():
                raise TrialCancelledError

        with pytest.raises(TrialCancelledError):
            prepare(spec, cache=cache_directory, progress=cancel_at_last_call)
        assert not list_entries(cache_directory) and threading.active_count() <= thread_count


def test_concurrent_prepare_decodes_once(spec, cache_directory, monkeypatch):
    decode_source, decoding_threads, is_waiting = prepare_module.decode_source, [], threading.Event()

    def decode_slowly(*arguments):
        decoding_threads.append(threading.get_ident())
        is_waiting.wait(30)
        return decode_source(*arguments)

    def report_progress(decoded_count, total_count):
        if decoding_threads and threading.get_ident() != decoding_threads[0]:
            is_waiting.set()

    monkeypatch.setattr(prepare_module, "decode_source", decode_slowly)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(
            lambda _: prepare(spec, cache=cache_directory, progress=report_progress), range(2)
        )
    assert len(decoding_threads) == 1 and get_classes_by_id(first) == get_classes_by_id(second)


def test_partial_entry_of_killed_process_is_removed(spec, data_directory, cache_directory):
    script = """
import os, sys, pathlib
from nasmith.data.prepare import prepare
from nasmith.schemas.data import DataSpec
kill_process = lambda decoded_count, total_count: decoded_count and os.kill(os.getpid(), 9)
prepare(DataSpec(path=sys.argv[1]), cache=pathlib.Path(sys.argv[2]), progress=kill_process)
"""
    assert (
        subprocess.run([sys.executable, "-c", script, data_directory, cache_directory]).returncode
        == -signal.SIGKILL
    )
    (partial_entry,) = list_entries(cache_directory)
    assert open_cached_dataset(cache_directory, partial_entry.removesuffix(".partial_entry")) is None
    other = prepare_dataset(data_directory, size=16).summary.fingerprint
    assert list_entries(cache_directory) == {other}
    assert len(get_classes_by_id(prepare(spec, cache=cache_directory))) == 40


def test_corrupt_entry_is_rebuilt(spec, cache_directory):
    expected = get_classes_by_id(prepare(spec, cache=cache_directory))
    os.truncate(next(cache_directory.glob("prepared/*/images.u8")), 100)
    assert get_classes_by_id(prepare(spec, cache=cache_directory)) == expected


def test_least_recently_used_entry_is_evicted_and_stays_readable(spec, cache_directory):
    def add_entry(seed, cap_bytes=300_000):
        settings = spec.model_copy(update={"split_seed": seed, "size": 32})
        return prepare(settings, cache=cache_directory, cap_bytes=cap_bytes)

    first, second = add_entry(0), add_entry(1)
    for age, dataset in enumerate((first, second)):
        os.utime(cache_directory / "prepared" / dataset.summary.fingerprint, (age, age))
    open_cached_dataset(cache_directory, first.summary.fingerprint)
    third = add_entry(2)
    assert list_entries(cache_directory) == {first.summary.fingerprint, third.summary.fingerprint}
    assert len(get_classes_by_id(second)) == 40
    assert {add_entry(3, cap_bytes=1).summary.fingerprint} == list_entries(cache_directory)


def test_prepare_rejects_dataset_larger_than_free_disk_space(spec, cache_directory, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(DataError, match="make space or set a smaller `size`"):
        prepare(spec, cache=cache_directory)


def test_prepare_leaves_no_entry_if_disk_fills(spec, cache_directory, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space remaining_calls on device")

    monkeypatch.setattr(os, "pwrite", raise_disk_full)
    with pytest.raises(DataError, match=r"cannot write to the data cache .* No space remaining_calls"):
        prepare(spec, cache=cache_directory)
    assert not list_entries(cache_directory)


def test_dataset_larger_than_memory_opens(spec, cache_directory):
    key = prepare(spec, cache=cache_directory).summary.fingerprint
    directory = cache_directory / "prepared" / key
    header = json.loads((directory / "dataset.json").read_text())
    header["summary"]["size"] = [2048, 2048]
    header["summary"]["splits"]["train"]["images"] = 40_000 - 8
    (directory / "dataset.json").write_text(json.dumps(header))
    np.zeros(40_000, np.int64).tofile(directory / "labels.i64")
    try:
        os.truncate(directory / "images.u8", 40_000 * 2048 * 2048 * 3)  # 500 GB, sparse
        assert open_cached_dataset(cache_directory, key).splits["test"].images[-1, -1, -1].tolist() == [
            0,
            0,
            0,
        ]
    finally:
        shutil.rmtree(directory)
