from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from benchmarks.mirroring_data import (
    create_polygons,
    create_text,
    draw_arrow,
    draw_clutter,
    generate_dataset,
    mirror_shape,
    rotate_shape,
)
from nasmith.data.dataset import Split
from nasmith.data.mirroring.decision import resolve_mirroring
from nasmith.data.mirroring.samples import extract_samples

TASKS = ["classification", "detection", "segmentation"]
ARROWS = [draw_arrow, mirror_shape(draw_arrow)]
POLYGONS = create_polygons(6)
LEFT_RIGHT_PLACEMENT = {"x_ranges": [(0, 0.3), (0.7, 1)], "scales": (0.25, 0.4)}


def update_summary(dataset, **fields):
    return replace(dataset, summary=dataset.summary.model_copy(update=fields))


@pytest.mark.parametrize("task", TASKS)
def test_one_mirrored_pair_among_many_classes_disables_flips(task):
    summary = resolve_mirroring(generate_dataset(task, POLYGONS + ARROWS, 20, size=32))
    assert not summary.flip
    assert "classes '6' and '7'" in summary.notes[-1]


@pytest.mark.parametrize("task", TASKS)
def test_classes_that_differ_only_in_position_disable_flips(task):
    summary = resolve_mirroring(
        generate_dataset(task, POLYGONS[:1] * 2 + POLYGONS[1:2], 20, size=32, **LEFT_RIGHT_PLACEMENT)
    )
    assert not summary.flip
    assert "classes '0' and '1'" in summary.notes[-1]


@pytest.mark.parametrize("task", TASKS)
def test_text_disables_flips(task):
    shapes = [create_text(text) for text in ("7", "R", "4")]
    assert not resolve_mirroring(generate_dataset(task, shapes, 20, size=32)).flip


@pytest.mark.parametrize("task", TASKS)
def test_direction_independent_classes_keep_flips(task):
    shapes = [rotate_shape(draw_arrow, 90), rotate_shape(draw_arrow, 270), *POLYGONS]
    summary = resolve_mirroring(generate_dataset(task, shapes, 12, size=32, background=draw_clutter))
    assert summary.flip
    assert summary.notes[-1].startswith("Horizontal flips are on")


def test_position_keeps_flips_when_appearance_separates_classes():
    assert resolve_mirroring(generate_dataset("detection", POLYGONS[:4], 30, **LEFT_RIGHT_PLACEMENT)).flip


def test_constant_images_keep_flips():
    dataset = generate_dataset("classification", ARROWS, 20, size=8)
    train = dataset.splits["train"]
    train.images[:] = 255 * train.labels[:, None, None, None]
    assert resolve_mirroring(dataset).flip


def test_one_unsafe_task_disables_flips_for_all():
    dataset = generate_dataset("detection", ARROWS, 20, size=32)
    train = dataset.splits["train"]
    train.labels[:] = np.arange(len(train)) % 2
    classification = update_summary(dataset, task="classification", notes=["Earlier note."])
    assert resolve_mirroring(classification).flip
    multitask = update_summary(classification, others=[dataset.summary])
    summary = resolve_mirroring(multitask)
    assert [task.flip for task in summary.tasks.values()] == [False, False]
    assert summary.notes == ["Earlier note.", *summary.others[0].notes]
    assert multitask.summary.flip and resolve_mirroring(multitask) == summary


@pytest.mark.parametrize(
    ("count_per_class", "fields", "reason"),
    [
        (10, {"flip": False}, "the dataset declares"),
        (10, {"classes": ["Left_lung", "Right_lung"]}, "'Left_lung' and 'Right_lung'"),
        (3, {}, "no class has the 4 training samples"),
    ],
)
def test_flips_are_disabled_without_measured_evidence(count_per_class, fields, reason):
    dataset = generate_dataset("classification", POLYGONS[:2], count_per_class, size=24)
    summary = resolve_mirroring(update_summary(dataset, **fields))
    assert not summary.flip and reason in summary.notes[-1]


def test_sample_count_is_bounded_and_covers_rare_classes():
    labels = np.repeat([0, 1, 2], [1_000_000, 5000, 10])
    image = np.asarray(Image.new("RGB", (512, 512)))
    samples = extract_samples(Split(np.broadcast_to(image, (len(labels), 512, 512, 3)), labels), None, 50)
    assert np.bincount(samples.labels).tolist() == [20, 20, 10]
