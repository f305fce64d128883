import gzip
import hashlib
import io
import pickle
import struct
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import URLError

import numpy as np
import pytest
from filelock import FileLock

from nasmith.data import digits
from nasmith.data.prepare import prepare
from nasmith.errors import DataError, TrialCancelledError
from nasmith.schemas.data import DataSpec
from tests.data.samples import get_split_sizes, prepare_dataset, write_file


def compute_md5(data):
    return hashlib.md5(data).hexdigest()


@pytest.fixture
def datasets(monkeypatch):
    """Return `torchvision.datasets`, with `urlopen` failing as it does without a network."""
    from torchvision import datasets

    def raise_url_error(*_, **__):
        raise URLError("Name or service not known")

    monkeypatch.setattr("urllib.request.urlopen", raise_url_error)
    return datasets


def test_digits_dataset_is_prepared_by_name(cache_directory, monkeypatch):
    monkeypatch.setattr(digits, "SPLIT_SIZES", {"train": 40, "val": 20, "test": 10})
    summary = prepare(DataSpec(name="digits"), cache=cache_directory).summary
    assert (get_split_sizes(summary), summary.size, summary.flip) == ([40, 20, 10], (32, 32), False)
    assert summary.repairs == summary.notes == []


def test_digits_splits_share_no_source_glyph():
    glyphs = [
        {scene.glyph_index for scene in digits.generate_scenes(split, 1200)} for split in digits.SPLIT_SIZES
    ]
    assert sum(map(len, glyphs)) == len(set.union(*glyphs)) == 1797


def test_digit_box_and_mask_cover_the_glyph():
    for scene in digits.generate_scenes("val", 50):
        left, top, right, bottom = scene.box
        assert scene.mask[top:bottom, left:right].sum() == scene.mask.sum()
        assert bottom - top >= 12
        assert scene.image[scene.mask].mean() > scene.image[~scene.mask].mean() + 40


def test_digits_directories_are_determined_by_seed(tmp_path):
    for name, seed in (("first", 0), ("repeated", 0), ("other", 1)):
        digits.write_class_directories(tmp_path / name, 30, seed)
    first, repeated, other = (
        prepare_dataset(tmp_path / name).summary for name in ("first", "repeated", "other")
    )
    assert first == repeated and first.fingerprint != other.fingerprint
    assert (first.classes, get_split_sizes(first)) == (digits.CLASS_NAMES, [10, 10, 10])


def test_fashion_mnist_is_read_from_idx_files(datasets, cache_directory, monkeypatch):
    resources, labels = [], np.arange(30, dtype=np.uint8) % 10
    for offset, prefix in enumerate(("train", "t10k")):
        images = (np.arange(30, dtype=np.uint8) + 100 * offset).repeat(28 * 28)
        files = {
            f"{prefix}-images-idx3-ubyte.gz": struct.pack(">4I", 2051, 30, 28, 28) + images.tobytes(),
            f"{prefix}-labels-idx1-ubyte.gz": struct.pack(">2I", 2049, 30) + labels.tobytes(),
        }
        for name, content in files.items():
            write_file(
                cache_directory / "downloads/fashion-mnist/FashionMNIST/raw" / name,
                compressed := gzip.compress(content),
            )
            resources.append((name, compute_md5(compressed)))
    monkeypatch.setattr(datasets.FashionMNIST, "resources", resources)
    dataset = prepare(DataSpec(name="fashion-mnist"), cache=cache_directory)
    assert (dataset.summary.classes[1], get_split_sizes(dataset.summary)) == ("Trouser", [20, 10, 30])
    for name, split in dataset.splits.items():
        assert split.images.shape[1:] == (28, 28, 3)
        assert (split.images[:, 0, 0, 2] % 10 == split.labels).all()
        assert ((split.images >= 100) == (name == "test")).all()


@pytest.mark.parametrize(("name", "label_key"), [("cifar10", "labels"), ("cifar100", "fine_labels")])
def test_cifar_is_read_from_archive(datasets, cache_directory, monkeypatch, name, label_key):
    dataset_class = getattr(datasets, name.upper())
    pixels = np.array([(n, 100, 200) for n in range(6)], np.uint8).repeat(1024, axis=1)
    train_batch, test_batch = (
        pickle.dumps({"data": pixels + offset, label_key: [0, 1] * 3}) for offset in (0, 10)
    )
    meta, buffer = pickle.dumps({dataset_class.meta["key"]: ["apple", "bear"]}), io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for file, content in (("train", train_batch), ("test", test_batch), ("m", meta)):
            member = tarfile.TarInfo(f"{dataset_class.base_folder}/{file}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    write_file(cache_directory / "downloads" / name / dataset_class.filename, buffer.getvalue())
    monkeypatch.setattr(dataset_class, "tgz_md5", compute_md5(buffer.getvalue()))
    monkeypatch.setattr(dataset_class, "train_list", [["train", compute_md5(train_batch)]])
    monkeypatch.setattr(dataset_class, "test_list", [["test", compute_md5(test_batch)]])
    monkeypatch.setattr(
        dataset_class, "meta", {**dataset_class.meta, "filename": "m", "md5": compute_md5(meta)}
    )
    dataset = prepare(DataSpec(name=name), cache=cache_directory)
    assert (dataset.summary.classes, get_split_sizes(dataset.summary)) == (["apple", "bear"], [4, 2, 6])
    train = dataset.splits["train"]
    assert (train.images[..., 1:] == (100, 200)).all()
    assert (train.images[:, 0, 0, 0] % 2 == train.labels).all()


@pytest.mark.parametrize("name", ["cifar10", "fashion-mnist"])
def test_download_without_network_raises(datasets, cache_directory, name):
    with pytest.raises(DataError, match=f"cannot download {name} .*Name or service not known.*`digits`"):
        prepare(DataSpec(name=name), cache=cache_directory)


@pytest.fixture
def server(monkeypatch):
    """A loopback server for `fashion-mnist`. It stalls until teardown on a path that is not in `files`."""
    from torchvision.datasets import FashionMNIST

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            content = server.files.get(self.path[1:])
            if content or server.sends_headers:
                self.send_response(200)
                self.send_header("Content-Length", str(len(content) if content else 100))
                self.end_headers()
                self.wfile.write(content or b"partial")
            if not content:
                server.stalled.set()
                server.released.wait(5)
                server.released.set()

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.sends_headers = {}, True
        server.stalled, server.released = threading.Event(), threading.Event()
        monkeypatch.setattr(FashionMNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.released.set()
        server.shutdown()


def assert_download_abandoned(server, cache):
    assert not server.released.is_set()
    with FileLock(cache / "downloads/fashion-mnist.lock", timeout=0):
        assert not list(cache.rglob("*.gz"))


@pytest.mark.parametrize("sends_headers", [False, True])
def test_stalled_download_can_be_cancelled(server, cache_directory, sends_headers):
    def cancel_when_stalled(done, total):
        if server.stalled.is_set():
            raise TrialCancelledError

    server.sends_headers = sends_headers
    with pytest.raises(TrialCancelledError):
        prepare(DataSpec(name="fashion-mnist"), cache=cache_directory, progress=cancel_when_stalled)
    assert_download_abandoned(server, cache_directory)


@pytest.mark.parametrize("sends_headers", [False, True])
def test_stalled_download_times_out(server, cache_directory, monkeypatch, sends_headers):
    monkeypatch.setattr("nasmith.data.download.TIMEOUT_SECONDS", 0.1)
    server.sends_headers = sends_headers
    with pytest.raises(DataError, match=r"cannot download fashion-mnist .*127\.0\.0\.1.*timed out"):
        prepare(DataSpec(name="fashion-mnist"), cache=cache_directory)
    assert_download_abandoned(server, cache_directory)


def test_download_is_verified_and_reused(server, cache_directory, monkeypatch):
    for prefix in ("train", "t10k"):
        images = np.random.default_rng(len(prefix)).bytes(30 * 28 * 28)
        server.files |= {
            f"{prefix}-images-idx3-ubyte.gz": gzip.compress(struct.pack(">4I", 2051, 30, 28, 28) + images),
            f"{prefix}-labels-idx1-ubyte.gz": gzip.compress(
                struct.pack(">2I", 2049, 30) + bytes(range(10)) * 3
            ),
        }
    with pytest.raises(DataError, match=r"bytes received have MD5 \w+, expected"):
        prepare(DataSpec(name="fashion-mnist"), cache=cache_directory)
    resources = [(name, compute_md5(content)) for name, content in server.files.items()]
    monkeypatch.setattr("torchvision.datasets.FashionMNIST.resources", resources)
    for split_seed in range(2):
        summary = prepare(
            DataSpec(name="fashion-mnist", split_seed=split_seed), cache=cache_directory
        ).summary
        assert get_split_sizes(summary) == [20, 10, 30]
        server.files.clear()


def test_unknown_dataset_name_raises(cache_directory):
    with pytest.raises(DataError, match="no dataset is named mnist; the public ones are cifar10"):
        prepare(DataSpec(name="mnist"), cache=cache_directory)
