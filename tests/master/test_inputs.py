"""A worker on another machine gets a job's data from a real master."""

import shutil

import pytest

from nasmith.client.transport import ApiError
from nasmith.client.worker import WorkerClient
from nasmith.data import archive
from nasmith.data.prepare import check_dataset
from nasmith.models import pretrained
from nasmith.settings import derive_worker_token
from nasmith_worker.input_cache import InputCache
from tests.master.conftest import SQLITE_ONLY

pytestmark = SQLITE_ONLY


@pytest.fixture
def remote_client(master_url, tmp_path, monkeypatch):
    """Yield a non-loopback worker client that records the names of the inputs that it downloads."""
    monkeypatch.setenv("NASMITH_HOME", str(tmp_path / "node"))
    with WorkerClient(master_url, derive_worker_token("secret")) as client:
        stream_input, client.is_loopback, client.streamed_inputs = client.stream_input, False, []
        client.stream_input = lambda job, name: client.streamed_inputs.append(name) or stream_input(job, name)
        yield client


def submit_job(api, **spec):
    return api.master.get_job(api.post("jobs", **spec).raise_for_status().json()["id"])


def relocate_data(job, root, data):
    """Return `job` with its data at `root / data`, as on a node whose files differ from the master's."""
    spec = job.spec.model_copy(update={"data": job.spec.data.model_copy(update={"path": str(root / data)})})
    return job.model_copy(update={"spec": spec, "data_roots": [str(root)]})


@pytest.mark.parametrize("dataset_fixture", ["digits", "scenes", "masked", "multitask"])
def test_streamed_dataset_has_same_fingerprint_and_is_downloaded_once(
    api, remote_client, request, tmp_path, dataset_fixture
):
    directory = request.getfixturevalue(dataset_fixture)
    data = shutil.copytree(directory[0] if dataset_fixture == "scenes" else directory, api.data_root / "data")
    spec = submit_job(api, data="data").spec.data
    expected = check_dataset(spec, cache=tmp_path).fingerprint
    for _ in range(2):
        job = relocate_data(submit_job(api, data="data"), tmp_path, "missing")
        assert InputCache(remote_client).load(job, lambda _: None).summary.fingerprint == expected
    assert remote_client.streamed_inputs == ["data"] and not list((tmp_path / "node").rglob("*.png"))

    (tmp_path / "upload.tar").write_bytes(b"".join(archive.pack_dataset(data)))
    archive.unpack_archive(tmp_path / "upload.tar", tmp_path / "upload", max_bytes=10**9, max_files=10**6)
    assert (
        check_dataset(spec.model_copy(update={"path": str(tmp_path / "upload")}), cache=tmp_path).fingerprint
        == expected
    )


def test_mount_is_read_directly_unless_its_files_differ(api, remote_client, digits, tmp_path):
    shutil.copytree(digits, api.data_root / "data")
    mount, job = shutil.copytree(digits, tmp_path / "mount/data"), submit_job(api, data="data")
    direct = InputCache(remote_client).load(relocate_data(job, mount.parent, "data"), lambda _: None)
    assert remote_client.streamed_inputs == []
    shutil.rmtree(mount / "3")
    streamed = InputCache(remote_client).load(relocate_data(job, mount.parent, "data"), lambda _: None)
    assert remote_client.streamed_inputs == ["data"] and streamed.summary == direct.summary


def test_weights_file_is_streamed(api, remote_client, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "LOCAL_WEIGHT_PATHS", {})
    directory, space = scenes
    shutil.copytree(directory, api.data_root / "data")
    weights = shutil.copy(space["weights"], api.data_root)
    job = submit_job(api, data="data", space={**space, "weights": weights})
    InputCache(remote_client).load(relocate_data(job, tmp_path / "other", "data"), lambda _: None)
    local_copy = pretrained.LOCAL_WEIGHT_PATHS[str(weights)]
    assert local_copy.is_relative_to(tmp_path / "node")
    assert local_copy.read_bytes() == (api.data_root / "backbone.safetensors").read_bytes()


def test_streaming_rejects_symlink_outside_data_roots(api, remote_client):
    job = submit_job(api, data="set")
    (api.directory / "secret.txt").write_text("private")
    (api.data_root / "set/labels.txt").symlink_to(api.directory / "secret.txt")
    with pytest.raises(ApiError, match="outside the data roots"):
        list(remote_client.stream_input(job.id, "data"))
