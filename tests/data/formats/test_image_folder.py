import os
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from nasmith.data import source
from nasmith.data.prepare import check_dataset
from nasmith.errors import DataError
from nasmith.schemas.data import DataSpec
from tests.data.samples import (
    create_id_png,
    create_noise_image,
    encode_image,
    get_classes_by_id,
    get_image_ids,
    get_split_sizes,
    prepare_dataset,
    write_file,
    write_image_tree,
)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    counts=st.dictionaries(
        st.sampled_from(["cat", "Dog", "10", "9", "猫", "a b", "train", "test_tube", "mask", "x.png"]),
        st.integers(3, 7),
        min_size=2,
        max_size=4,
    ),
    wrapper=st.sampled_from(["", "wrapper/", "a/b/"]),
    train=st.sampled_from(["train", "Training", "TRAIN", "seg_train/seg_train", "train/images"]),
    val=st.sampled_from([None, "val", "Valid", "validation", "dev"]),
    test=st.sampled_from(["test", "Testing", "test_set"]),
    subdirectory=st.sampled_from(["", "/day/1"]),
)
def test_images_keep_their_class_and_split(tmp_path_factory, counts, wrapper, train, val, test, subdirectory):
    data = tmp_path_factory.mktemp("case") / "data"
    locations = {
        f"{wrapper}{directory}/{name}{subdirectory}": (split, name)
        for split, directory in {"train": train, "val": val, "test": test}.items()
        for name in counts
        if directory
    }
    directories = write_image_tree(
        data, {directory: counts[name] for directory, (_, name) in locations.items()}
    )
    dataset = prepare_dataset(data)
    assert get_classes_by_id(dataset) == {
        image_id: locations[directory][1] for image_id, directory in directories.items()
    }
    for name, split in dataset.splits.items():
        assert {locations[directories[n]][0] for n in get_image_ids(split)} == {
            name if val or name != "val" else "train"
        }
    assert dataset.summary.repairs == []
    assert len(dataset.summary.notes) == (val is None)


def test_classes_are_normalized_and_sorted_naturally(data_directory):
    write_image_tree(
        data_directory, dict.fromkeys(["c10", "c2", "B", "a", unicodedata.normalize("NFD", "é")], 3)
    )
    assert prepare_dataset(data_directory).summary.classes == ["a", "B", "c2", "c10", "é"]


def test_hidden_files_and_empty_directories_are_ignored(data_directory):
    write_image_tree(data_directory, {"cat": 5, "dog": 5})
    expected = prepare_dataset(data_directory).summary
    for hidden_path in (
        ".DS_Store",
        "cat/._0.png",
        ".ipynb_checkpoints/a.png",
        "__MACOSX/cat/a.png",
        "dog/Thumbs.db",
    ):
        write_file(data_directory / hidden_path, create_id_png(99))
    (data_directory / "cat/0.txt").write_text("a caption")
    (data_directory / "empty").mkdir()
    assert prepare_dataset(data_directory).summary == expected


@pytest.mark.parametrize(
    "directories", [["bus", "train"], ["invalid", "valid"], ["a", "b", "c", "dev", "train"]]
)
def test_class_may_have_split_name(data_directory, directories):
    write_image_tree(data_directory, dict.fromkeys(directories, 3))
    assert prepare_dataset(data_directory).summary.classes == directories


@pytest.mark.parametrize("test", ["test", "test/unknown", "test/images", "predict"])
def test_unlabeled_images_are_excluded(data_directory, test):
    write_image_tree(data_directory, {"train/a": 10, "train/b": 10, "val/a": 1, "val/b": 1, test: 4})
    summary = prepare_dataset(data_directory).summary
    assert (summary.classes, get_split_sizes(summary)) == (["a", "b"], [18, 2, 2])
    assert summary.repairs[0].startswith(f"Excluded 4 images in no class directory of a split: {test}/22.png")


def test_classes_missing_from_split_keep_their_indices(data_directory):
    write_image_tree(
        data_directory, {"train/a": 2, "train/b": 2, "val/B/x": 1, "val/B/y": 1, "test/a": 1, "test/c": 1}
    )
    summary = prepare_dataset(data_directory).summary
    assert [split.per_class for split in summary.splits.values()] == [[2, 2, 0], [0, 2, 0], [1, 0, 1]]
    assert "Kept classes that have no image in the train split: c." in summary.repairs


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({".": 4}, "no class directories"),
        ({"train": 4, "test1": 4}, "no class directories"),
        ({"train": 4, "test": 4, "extra": 1}, "no class directories"),
        ({"cat": 4}, "only the class cat"),
        ({"val/a": 3, "val/b": 3, "test/a": 3}, "no train directory"),
        ({"train/a": 3, "train/b": 3, "bus": 3}, "could be a split, or a class"),
        ({"a": 2, "b": 2}, "too few distinct images to cut a test split"),
        ({}, "No such file"),
    ],
)
def test_unusable_layout_raises(data_directory, counts, message):
    write_image_tree(data_directory, counts)
    with pytest.raises(DataError, match=message):
        prepare_dataset(data_directory)


def test_check_summarizes_dataset_too_small_to_split(data_directory, cache_directory):
    write_image_tree(data_directory, {"a": 1, "b": 1})
    summary = check_dataset(DataSpec(path=str(data_directory)), cache=cache_directory)
    assert get_split_sizes(summary) == [2, 0, 0]
    assert "too few distinct images" in summary.repairs[0]


def test_invalid_files_are_skipped_and_reported(data_directory):
    directories = write_image_tree(data_directory, {"a": 6, "b": 6})
    write_file(data_directory / "a/cut.jpg", encode_image(create_noise_image(0, (64, 64, 3)), "JPEG")[:1500])
    write_file(data_directory / "a/empty.png", b"")
    write_file(data_directory / "only/page.jpg", b"<html>")
    os.mkfifo(data_directory / "b/pipe.png")
    (data_directory / "b/gone.png").symlink_to("nowhere")
    (data_directory / "b/zero.png").symlink_to("/dev/zero")
    dataset = prepare_dataset(data_directory)
    assert get_classes_by_id(dataset) == directories
    assert dataset.summary.classes == ["a", "b"]
    reported_files = [repair.split(":")[0].removeprefix("Skipped ") for repair in dataset.summary.repairs]
    assert reported_files == [
        "a/cut.jpg",
        "a/empty.png",
        "b/gone.png",
        "b/pipe.png",
        "b/zero.png",
        "only/page.jpg",
    ]


def test_invalid_file_reports_and_count_are_limited(data_directory):
    write_image_tree(data_directory, {"a": 150, "b": 150})
    for image_id in range(60):
        write_file(data_directory / f"a/bad{image_id}.png", b"?")
    repairs = prepare_dataset(data_directory).summary.repairs
    assert (len(repairs), repairs[-1]) == (51, "Skipped 10 more broken images.")
    for image_id in range(60):
        write_file(data_directory / f"b/bad{image_id}.png", b"?")
    with pytest.raises(DataError, match=r"too many .* broken: a/bad0.png \(it is not an image"):
        prepare_dataset(data_directory)


def test_error_for_lost_class_names_invalid_files(data_directory):
    write_image_tree(data_directory, {"a": 5})
    write_file(data_directory / "b/x.heic", b"?")
    with pytest.raises(DataError, match=r"only the class a .* b/x.heic"):
        prepare_dataset(data_directory)


def test_duplicates_across_given_splits_are_excluded(data_directory):
    write_image_tree(data_directory, {"train/a": 5, "train/b": 5, "test/a": 1, "test/b": 1})
    write_file(data_directory / "test/a/copy.png", create_id_png(0))
    (repair,) = prepare_dataset(data_directory).summary.repairs
    assert "Left 1 image out of the test split" in repair and "test/a/copy.png = train/a/0.png" in repair


def test_duplicates_stay_in_one_generated_split(data_directory):
    for image_id, directory in write_image_tree(data_directory, {"a": 10, "b": 10}).items():
        write_file(data_directory / directory / f"copy{image_id}.png", create_id_png(image_id))
    assert [len(set(get_image_ids(split))) for split in prepare_dataset(data_directory).splits.values()] == [
        16,
        2,
        2,
    ]


def test_small_classes_are_reported(data_directory):
    write_image_tree(data_directory, {"a": 20, "one": 1, "two": 2})
    summary = prepare_dataset(data_directory).summary
    assert [split.per_class for split in summary.splits.values()] == [[16, 1, 1], [2, 0, 1], [2, 0, 0]]
    assert "The test split lacks classes with too few distinct images: one, two." in summary.notes


def test_too_many_classes_raise(data_directory, monkeypatch):
    monkeypatch.setattr(source, "MAX_CLASSES", 2)
    write_image_tree(data_directory, dict.fromkeys("abc", 3))
    with pytest.raises(DataError, match=r"3 classes .* limit is 2"):
        prepare_dataset(data_directory)


MASK = encode_image(Image.fromarray(np.eye(16, dtype=np.uint8)))


@pytest.mark.parametrize(
    ("image", "annotation", "content", "task"),
    [
        ("{s}/{n}.jpg", "{s}/{n}.json", b'{"shapes": [{"shape_type": "polygon"}]}', "detection"),
        ("images/{n}.jpg", "masks/m{n}.png", MASK, "segmentation"),
    ],
    ids=["labelme", "masks with other names"],
)
def test_other_tasks_are_not_read_as_classification(data_directory, image, annotation, content, task):
    for n in range(8):
        write_file(
            data_directory / image.format(s="ab"[n % 2], n=n), encode_image(create_noise_image(n), "JPEG")
        )
        write_file(data_directory / annotation.format(s="ab"[n % 2], n=n), content)
    with pytest.raises(DataError, match=f"a {task} dataset"):
        prepare_dataset(data_directory)


def test_photos_in_mask_directory_are_a_class(data_directory):
    for n in range(8):
        write_file(
            data_directory / ("face", "mask")[n % 2] / f"{n // 2}.png", encode_image(create_noise_image(n))
        )
    assert prepare_dataset(data_directory).summary.classes == ["face", "mask"]
