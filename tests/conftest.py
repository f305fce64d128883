import os
import signal

import pytest
import timm
import torch
from safetensors.torch import save_file

from nasmith.data.digits import write_class_directories
from nasmith.jobs.local_job import LocalJob
from nasmith.schemas.job_spec import JobSpec
from tests.support.scenes import write_detection_scenes, write_multitask_scenes, write_segmentation_scenes


def require_dependency(is_available, description):
    """Skip the test unless `is_available`. In CI, fail it instead."""
    if not is_available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {description}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Group tests by file, to share fixtures. Ray tests share a port, so they form one group, run first."""
    items.sort(key=lambda item: not item.get_closest_marker("ray"))
    for item in items:
        group = "ray" if item.get_closest_marker("ray") else f"{item.path.parent.name}.{item.path.stem}"
        if group == "ray" or not item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Isolate tests from the developer's state directory and service."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("NASMITH_")]:
            patch.delenv(name)
        patch.setenv("NASMITH_HOME", str(tmp_path_factory.mktemp("home")))
        torch.set_num_threads(1)  # more threads only contend with the other test processes
        signal.signal(signal.SIGINT, signal.default_int_handler)  # background shell jobs inherit SIG_IGN
        yield


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """Class directories with 600 generated images."""
    path = tmp_path_factory.mktemp("data") / "digits"
    write_class_directories(path, 600, seed=0)
    return path


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A small detection dataset, and the space settings of a tiny detector with a local weights file."""
    root = tmp_path_factory.mktemp("scenes")
    torch.manual_seed(0)
    save_file(
        timm.create_model("test_resnet", zero_init_last=False).state_dict(), root / "backbone.safetensors"
    )
    space = {"name": "nas_fpn", "backbone": "test_resnet", "width": 16, "stacks": 1, "head_depth": 1}
    directory = write_detection_scenes(root / "scenes", "{s}/images/{n}.png", "{s}/labels/{n}.txt")
    return directory, {**space, "weights": str(root / "backbone.safetensors")}


@pytest.fixture(scope="session")
def masked(scenes):
    """The same scenes as a segmentation set."""
    return write_segmentation_scenes(scenes[0].with_name("masked"))


@pytest.fixture(scope="session")
def multitask(scenes):
    return write_multitask_scenes(scenes[0].with_name("multitask"))


@pytest.fixture(scope="session")
def detection_job(scenes):
    directory, space = scenes

    def create_job(**settings):
        spec = {"data": str(directory), **settings, "space": space | settings.get("space", {})}
        return LocalJob(JobSpec.parse(spec))

    return create_job
