"""Writes a copy of a dataset with its existing labels and the pseudo-labels of teachers."""

import io
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from nasmith.data import images
from nasmith.data.formats.multitask import MANIFEST_NAME, Manifest, drop_unused_classes, get_entry_labels
from nasmith.data.source import Source
from nasmith.errors import DataError, SpecError
from nasmith.pseudo_labeling.teachers import Teacher
from nasmith.schemas.data import SPLITS
from nasmith.tasks.registry import TASKS

MIN_CONFIDENCE = 0.5
MAX_IMAGE_SIZE = 1024
"""The limit on the width and height of the teachers' input images, and so of the masks written."""


def pseudo_label(
    source: Source,
    teachers: Sequence[Teacher],
    output_directory: Path,
    report_progress: Callable[[int], None] = lambda _: None,
) -> list[str]:
    """Write `source` with the labels of `teachers` to `output_directory`, which is created atomically.

    `report_progress` receives the number of images processed. Returns the skipped images with their errors.
    """
    labeled_sources = [labeled for labeled in (source, *source.others) if labeled.classes]
    tasks = {s.task: {"classes": s.classes, "model_labelled_by": s.teacher} for s in labeled_sources}
    for teacher in teachers:
        if teacher.task in tasks:
            raise SpecError(f"{teacher.name} would replace the {teacher.task} labels of the dataset")
        if len(teacher.classes) > (limit := TASKS[teacher.task].max_class_count):
            raise SpecError(f"{teacher.name} has {len(teacher.classes):,} classes; the limit is {limit}")
        tasks[teacher.task] = {"model_labelled_by": teacher.name}
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise DataError(f"{output_directory} exists already; specify a new or empty directory")
    entries, skipped = [], []
    try:
        output_directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=output_directory.parent) as temporary_directory:
            staging_directory = Path(temporary_directory, "dataset")
            (staging_directory / "images").mkdir(parents=True)
            for index, item in enumerate(source.read(np.arange(len(source.labels)))):
                report_progress(index)
                try:
                    data, image = _decode_image(item.load())
                except images.BrokenImageError as error:
                    skipped.append(f"{source.get_name(index)}: {error}")
                    continue
                suffix = item.suffix or f".{(images.open_image(data).format or '').lower()}"
                (staging_directory / (path := f"images/{index:06}{suffix}")).write_bytes(data)
                entry: dict[str, Any] = {"image": path, "split": SPLITS[source.splits[index]]}
                for labeled in labeled_sources:
                    entry |= get_entry_labels(labeled, index, image.size)
                for teacher in teachers:
                    outputs = teacher.run(image)
                    entry |= TASKS[teacher.task].create_pseudo_labels(outputs, image.size, MIN_CONFIDENCE)
                if mask := entry.get("mask"):
                    entry["mask"] = f"masks/{index:06}.png"
                    (staging_directory / "masks").mkdir(exist_ok=True)
                    mask.save(staging_directory / entry["mask"])
                entries.append(entry)
            if not entries:
                raise DataError(f"no image could be read; the first error is {skipped[0]}")
            for teacher in teachers:
                tasks[teacher.task]["classes"] = _select_classes(teacher, entries)
            manifest = Manifest.model_validate({"tasks": tasks, "images": entries, "flip": source.flip})
            content = manifest.model_dump_json(exclude_none=True).encode()
            (staging_directory / MANIFEST_NAME).write_bytes(content)
            staging_directory.replace(output_directory)
    except OSError as error:
        raise DataError(f"cannot write to {output_directory}: {error.strerror or error}") from error
    return skipped


def _decode_image(data: Any) -> tuple[bytes, Image.Image]:
    """Return `data`, which is a file's bytes or a pixel array, as a file's bytes and as an upright image."""
    if not isinstance(data, bytes):
        Image.fromarray(data).save(buffer := io.BytesIO(), "PNG")
        data = buffer.getvalue()
    size = np.array(images.parse_geometry(data).upright_size)
    width, height = np.maximum(1, size * min(1, MAX_IMAGE_SIZE / size.max())).round().astype(int).tolist()
    white_level = images.get_white_level(images.measure_image(data)[2])
    pixels = images.decode_image(data, (height, width), white_level).pixels
    return data, Image.frombytes("RGB", (width, height), pixels)


def _select_classes(teacher: Teacher, entries: list[dict[str, Any]]) -> list[str]:
    """Return the classes of `teacher` that `entries` use, and renumber the labels of `entries` in place."""
    classes = drop_unused_classes(entries, teacher.task, teacher.classes)
    if len(classes) < TASKS[teacher.task].min_class_count:
        predictions = "only one class" if classes else f"no box with a confidence of {MIN_CONFIDENCE}"
        raise DataError(f"{teacher.name} predicts {predictions} in these images, so its labels are unusable")
    return classes
