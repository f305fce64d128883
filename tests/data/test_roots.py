import subprocess
import sys

import pytest

from nasmith.data.prepare import check_dataset
from nasmith.data.roots import is_dataset_under_roots, resolve_data_path
from nasmith.errors import DataError
from nasmith.schemas.data import DataSpec
from tests.data.samples import get_split_sizes, write_image_tree


@pytest.fixture
def root(tmp_path):
    write_image_tree(tmp_path, {"root/set/a": 3, "root/set/b": 3, "root/more": 1, "root-outside": 1})
    (tmp_path / "root/exit").symlink_to(tmp_path / "root-outside")
    (tmp_path / "root/loop").symlink_to("loop")
    return tmp_path / "root"


def check_under_root(root):
    return check_dataset(DataSpec(path=str(root / "set")), cache=root / ".cache", roots=[root])


def test_resolve_accepts_paths_under_any_root(root, tmp_path):
    (tmp_path / "alias").symlink_to(root)
    roots = [tmp_path / "unmounted", tmp_path / "alias"]
    for path in ("set", "more/../set", str(root / "set"), str(tmp_path / "alias/set")):
        assert resolve_data_path(path, roots) == root / "set"


@pytest.mark.parametrize("path", ["../root-outside/", "exit/", "loop/../exit/", "{}-outside/"])
def test_resolve_does_not_reveal_whether_outside_path_exists(root, path):
    for name in ("7.png", "absent"):
        with pytest.raises(DataError) as error_info:
            resolve_data_path(path.format(root) + name, [root])
        assert str(error_info.value) == f"{path.format(root)}{name} leads outside the data roots ({root})"


@pytest.mark.parametrize(
    ("path", "message"),
    [("absent", "not found"), ("loop", "not found"), ("x" * 999, "not found"), ("\0", "valid")],
)
def test_resolve_rejects_missing_or_invalid_path(root, path, message):
    with pytest.raises(DataError, match=message):
        resolve_data_path(path, [root])


@pytest.mark.parametrize("target", ["exit", "exit/7.png", "exit/absent.png", "loop/../exit/7.png"])
def test_links_outside_roots_are_rejected(root, target):
    (root / "set/a/link.png").symlink_to(f"{root}/{target}")
    assert not is_dataset_under_roots(root / "set", [root])
    with pytest.raises(DataError, match=r"a/link\.png leads outside the data roots"):
        check_under_root(root)


def test_links_inside_roots_are_followed_without_cycles(root):
    (root / "set/a/more").symlink_to(root / "more")
    (root / "set/a/up").symlink_to("..")
    (root / "set/a/above").symlink_to(root)
    (root / "set/self").symlink_to("self")
    assert is_dataset_under_roots(root / "set", [root]) and not is_dataset_under_roots(
        root / "set", [root / "more"]
    )
    assert sum(get_split_sizes(check_under_root(root))) == 7


def test_exponentially_branching_links_are_rejected(root):
    for level in range(40):
        (root / f"level{level}").mkdir()
        for name in "xy":
            (root / f"level{level}" / name).symlink_to(root / f"level{level + 1}")
    (root / "set/a/branching").symlink_to(root / "level0")
    with pytest.raises(DataError, match="too many symbolic links"):
        check_under_root(root)


@pytest.mark.parametrize(
    ("modules", "dependencies"), [("roots, archive", "numpy PIL pyarrow torch"), ("prepare", "torch sklearn")]
)
def test_imports_do_not_load_heavy_dependencies(modules, dependencies):
    script = f"import sys, nasmith.schemas.data; from nasmith.data import {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not set(dependencies.split()) & set(loaded)
