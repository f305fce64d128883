import numpy as np
import pytest

from nasmith.data.prepare import read_source_for_labeling
from nasmith.errors import DataError, SpecError
from nasmith.pseudo_labeling.labeler import pseudo_label
from nasmith.pseudo_labeling.teachers import Teacher
from nasmith.schemas.data import DataSpec
from tests.data.formats.test_multitask import list_rows
from tests.data.samples import encode_image, prepare_dataset, write_file
from tests.support.scenes import (
    CLASS_NAMES,
    EXPECTED_SCENES,
    create_scene,
    extract_scenes,
    write_detection_scenes,
)


@pytest.fixture
def data_directory(tmp_path):
    return tmp_path / "data"


def run_teachers(path, *teachers):
    """Label the dataset at `path` with `teachers`. Return the skipped images and the output directory."""
    source = read_source_for_labeling(DataSpec(path=str(path), task="all"), path.parent)
    output_directory = path.with_name("labeled")
    return pseudo_label(source, teachers, output_directory), output_directory


def predict_left_half(image):
    """Return logits that predict class 1 on the left half, and are uniform on the right half."""
    logits = np.zeros((3, 2, 2), np.float32)
    logits[1, :, 0] = 9
    return [logits]


BOXES = np.array([[0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1]]), np.array([0.51, 0.49]), np.array([2, 0])
DETECTOR = Teacher("detector", "detection", list("abc"), lambda _: BOXES)
SEGMENTER = Teacher("segmenter", "segmentation", list("abc"), predict_left_half)
CLASSIFIER = Teacher(
    "classifier", "classification", list("abc"), lambda image: [np.eye(3)[image.getpixel((0, 0))[0] % 2]]
)


def test_confident_labels_are_added_and_evaluated_on_validation_split(data_directory):
    write_detection_scenes(data_directory, "{s}/images/{n}.png", "{s}/labels/{n}.txt")
    _, output_directory = run_teachers(data_directory, SEGMENTER, CLASSIFIER)
    dataset = prepare_dataset(output_directory, task="all")
    assert extract_scenes(dataset) == EXPECTED_SCENES and dataset.summary.classes == CLASS_NAMES
    assert [(t.model_labelled_by, t.held_out_split) for t in dataset.summary.tasks.values()] == [
        (None, "test"),
        ("segmenter", "val"),
        ("classifier", "val"),
    ]
    for image_id, split, row in list_rows(dataset):
        assert split.labels[row] == image_id % 2
        assert (split.masks[row, :, :48] == 1).all() and (split.masks[row, :, 62:] == 255).all()
    with pytest.raises(DataError, match="exists already"):
        run_teachers(data_directory, SEGMENTER)
    with pytest.raises(SpecError, match="would replace the detection labels"):
        run_teachers(data_directory, DETECTOR)


def test_unlabeled_images_get_boxes_and_failure_leaves_no_output(data_directory):
    for image_id in range(20):
        write_file(data_directory / f"{image_id}.png", encode_image(create_scene(image_id)[0]))
    write_file(data_directory / "broken.png", b"no")
    with pytest.raises(DataError, match="no box with a confidence"):
        run_teachers(data_directory, DETECTOR._replace(run=lambda _: [part[1:] for part in BOXES]))
    assert list(data_directory.parent.iterdir()) == [data_directory]
    skipped, output_directory = run_teachers(data_directory, DETECTOR)
    assert len(skipped) == 1 and "broken.png" in skipped[0]
    assert all(
        objects == [("c", (0, 0, 48, 32))]
        for _, objects in extract_scenes(prepare_dataset(output_directory)).values()
    )
