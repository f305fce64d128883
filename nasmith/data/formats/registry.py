"""Detects the format of the dataset at a path, and selects its reader."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nasmith.data.files import DataFile, scan_files, select_images_and_tables
from nasmith.data.formats.annotations import create_file_source
from nasmith.data.formats.detection import find_annotations, read_detection_dataset
from nasmith.data.formats.image_folder import read_image_folder
from nasmith.data.formats.image_index import infer_split
from nasmith.data.formats.mask_pairs import find_masks
from nasmith.data.formats.multitask import MANIFEST_NAME, merge_sources, read_manifest
from nasmith.data.formats.parquet import has_image_column, read_parquet
from nasmith.data.formats.segmentation import find_list_files, read_segmentation_dataset
from nasmith.data.source import TRAIN, Source, parse_split_name
from nasmith.errors import DataError
from nasmith.schemas.data import DataSpec


class DatasetReader(NamedTuple):
    files: list[DataFile]
    """All the files that the source depends on."""
    read: Callable[[], Source]
    image_count: int = 0
    """0 if it is unknown until `read` is called."""


def select_reader(
    spec: DataSpec,
    roots: Sequence[Path] | None,
    check_cancelled: Callable[[], None],
    *,
    unlabeled: bool = False,
) -> DatasetReader:
    """Return the reader for the dataset at `spec.path`, which must be inside `roots` unless that is None.

    If `unlabeled` is true, images without class directories are accepted as a source with no classes.
    """
    files = scan_files(path := Path(spec.path or ""), roots, check_cancelled)
    images, tables = select_images_and_tables(path, files)
    if manifest := next((file for file in files if file.parts[-1].lower() == MANIFEST_NAME), None):
        read_sources = partial(read_manifest, manifest, images, check_cancelled)
        return DatasetReader([*images, manifest], lambda: _select_source(read_sources(), spec))
    if tables and (not images or any(map(has_image_column, tables))):
        files, source = tables, read_parquet(tables)
    elif reader := _find_annotated_reader(files, images, spec, check_cancelled):
        return reader
    elif unlabeled and not _has_class_directories(images):
        files, source = images, _read_unlabeled_images(images)
    else:
        files, source = images, read_image_folder(images)
    _validate_task([source.task], spec)
    return DatasetReader(files, lambda: source, len(source.labels))


def _find_annotated_reader(
    files: list[DataFile], image_files: list[DataFile], spec: DataSpec, check_cancelled: Callable[[], None]
) -> DatasetReader | None:
    """Return a reader for the boxes in `files` or the masks in `image_files`, or None if neither exist."""
    masks, annotations = find_masks(image_files), find_annotations(files)
    mask_set = set(masks)
    images = [file for file in image_files if file not in mask_set]
    readers = {}
    if annotations:
        read_boxes = partial(read_detection_dataset, annotations, images, spec.exif, check_cancelled)
        readers["detection"] = DatasetReader(annotations.files, read_boxes)
    if masks:
        list_files = find_list_files(files)
        read_masks = partial(read_segmentation_dataset, images, masks, list_files, spec, check_cancelled)
        readers["segmentation"] = DatasetReader(list_files, read_masks)
    if not readers:
        return None
    _validate_task(list(readers), spec)
    matches = [reader for task, reader in readers.items() if spec.task in (None, "all", task)]
    # With all tasks, segmentation is the primary one, because fewer images usually have masks than boxes.
    selected = matches[::-1] if spec.task == "all" else matches[:1]

    def read_source() -> Source:
        first, *others = (reader.read() for reader in selected)
        return merge_sources(first, *others) if others else _note_other_tasks(first, list(readers), spec)

    return DatasetReader(image_files + [file for reader in selected for file in reader.files], read_source)


def _select_source(sources: list[Source], spec: DataSpec) -> Source:
    """Return the one of `sources` that `spec.task` selects, or the first with the others attached."""
    _validate_task(tasks := [source.task for source in sources], spec)
    if spec.task == "all":
        return replace(sources[0], others=tuple(sources[1:]))
    return _note_other_tasks(sources[tasks.index(spec.task) if spec.task else 0], tasks, spec)


def _validate_task(tasks: Sequence[str], spec: DataSpec) -> None:
    if spec.task not in (None, "all", *tasks):
        raise DataError(
            f"data.task is {spec.task}, but the dataset has labels only for {' and '.join(tasks)}"
        )


def _note_other_tasks(source: Source, tasks: Sequence[str], spec: DataSpec) -> Source:
    """Return `source` with a note on each of the other `tasks`, unless `spec.task` is set."""
    others = [task for task in tasks if task != source.task and not spec.task]
    notes = [f"The dataset also has {task} labels; `data.task: {task}` trains on those." for task in others]
    return replace(source, notes=[*source.notes, *notes])


def _has_class_directories(images: Sequence[DataFile]) -> bool:
    """Return whether the directories of `images` differ in more than the names of splits."""
    keys = {tuple(name for name in file.parts[:-1] if parse_split_name(name) is None) for file in images}
    return len(keys) > 1


def _read_unlabeled_images(images: Sequence[DataFile]) -> Source:
    splits = np.array([infer_split(file.parts[:-1]) or TRAIN for file in images])
    splits = splits if TRAIN in splits else np.full(len(images), TRAIN)
    return create_file_source("images", images, [], np.zeros(len(images), np.int64), splits)
