import json
import shutil

import numpy as np
import pytest

from nasmith.errors import DataError
from tests.data.samples import prepare_dataset
from tests.support.scenes import (
    EXPECTED_SCENES,
    create_mask,
    extract_scenes,
    write_detection_scenes,
    write_segmentation_scenes,
)


def list_rows(dataset):
    """Return (image id, split, row) for each image in `dataset`."""
    return [
        (int(s.images[row, 0, 0, 0]) - 100, s, row) for s in dataset.splits.values() for row in range(len(s))
    ]


def test_labels_of_all_tasks_stay_aligned_with_images(multitask):
    dataset = prepare_dataset(multitask, task="all")
    assert list(dataset.summary.tasks) == ["segmentation", "detection", "classification"]
    assert extract_scenes(dataset.select_task("detection")) == EXPECTED_SCENES
    for image_id, split, row in list_rows(dataset):
        assert split.labels[row] == image_id % 3 and np.array_equal(split.masks[row], create_mask(image_id))
    assert not prepare_dataset(multitask, task="detection").summary.others


def test_voc_with_all_tasks_keeps_images_with_boxes_and_masks(data_directory):
    write_detection_scenes(data_directory, "{s}/JPEGImages/{n}.png", "{s}/Annotations/{n}.xml")
    write_segmentation_scenes(data_directory, "{s}/JPEGImages/{n}.png", "{s}/SegmentationClass/{n}.png")
    (data_directory / "train/Annotations/3.xml").unlink()
    (data_directory / "train/SegmentationClass/5.png").unlink()
    dataset = prepare_dataset(data_directory, task="all")
    assert extract_scenes(dataset.select_task("detection")) == {
        n: v for n, v in EXPECTED_SCENES.items() if n not in (3, 5)
    }
    assert all(
        np.array_equal(split.masks[row], create_mask(image_id)) for image_id, split, row in list_rows(dataset)
    )


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"image": "../../etc/passwd"}, "not an image in the dataset"),
        ({"label": 3}, "has 3 classes, but uses index 3"),
        ({"mask": None}, "has no `mask`"),
        ({"objects": [{"box": [0.5, 0, 0.2, 1], "label": 0}]}, "has no area"),
        ({"objects": [{"box": [0, 0, 96, 64], "label": 0}]}, r"images\.0\.objects\.0\.box"),
    ],
)
def test_invalid_manifest_entry_raises(multitask, data_directory, overrides, cause):
    manifest = json.loads((shutil.copytree(multitask, data_directory) / "multitask.json").read_text())
    manifest["images"][0] |= overrides
    (data_directory / "multitask.json").write_text(json.dumps(manifest))
    with pytest.raises(DataError, match=cause):
        prepare_dataset(data_directory)
