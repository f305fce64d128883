"""The manifest of a dataset whose images have labels for several tasks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image
from pydantic import Field, ValidationError

from nasmith.config import Config, format_validation_errors
from nasmith.data.boxes import Boxes
from nasmith.data.files import DataFile, normalize_name
from nasmith.data.formats.annotations import create_file_source, try_read_header
from nasmith.data.formats.box_repair import MAX_BOXES
from nasmith.data.formats.mask_files import inspect_mask, read_mask
from nasmith.data.formats.parsing import read_content
from nasmith.data.images import BrokenImageError
from nasmith.data.masks import IGNORE_INDEX, Masks
from nasmith.data.source import Source, pluralize_count
from nasmith.errors import DataError
from nasmith.schemas.data import SPLITS, TaskName
from nasmith.utils.parallel import map_in_threads

MANIFEST_NAME = "multitask.json"
_LABEL_FIELDS = {"classification": "label", "detection": "objects", "segmentation": "mask"}

Coordinate = Annotated[float, Field(ge=0, le=1)]


class ManifestObject(Config):
    box: tuple[Coordinate, Coordinate, Coordinate, Coordinate]
    """Left, top, right and bottom, as fractions of the image size."""
    label: int = Field(ge=0)
    crowd: bool = False


class ManifestEntry(Config):
    image: str
    split: Literal["train", "val", "test"] = "train"
    label: int | None = Field(None, ge=0)
    objects: list[ManifestObject] | None = Field(None, max_length=MAX_BOXES)
    mask: str | None = None


class ManifestTask(Config):
    classes: list[str] = Field(min_length=1)
    model_labelled_by: str | None = None


class Manifest(Config):
    tasks: dict[TaskName, ManifestTask] = Field(min_length=1, description="The first is the primary task.")
    images: list[ManifestEntry] = Field(min_length=1)
    flip: bool = Field(True, description="False if a horizontal flip changes the meaning of an image.")


def read_manifest(
    file: DataFile, images: Sequence[DataFile], check_cancelled: Callable[[], None]
) -> list[Source]:
    """Return a source for each task in the manifest `file`. Its paths are only looked up among `images`."""
    try:
        manifest = Manifest.model_validate_json(read_content(file).decode("utf-8-sig", "replace"))
    except ValidationError as error:
        raise DataError(f"{file.name}: {format_validation_errors(error.errors())}") from error
    by_path = {image.parts: image for image in images}

    def find_image(path: str) -> DataFile:
        parts = (*file.parts[:-1], *normalize_name(path).replace("\\", "/").split("/"))
        if parts not in by_path:
            raise DataError(f"{file.name} names {path!r:.200}, which is not an image in the dataset")
        return by_path[parts]

    entries, files = manifest.images, [find_image(entry.image) for entry in manifest.images]
    headers = map_in_threads(try_read_header, files, check_cancelled)
    sizes = np.array([header.upright_size if header else (1, 1) for header in headers])
    splits = np.array([SPLITS.index(entry.split) for entry in entries])
    unlabeled = create_file_source("multitask", files, [], np.zeros(len(files), np.int64), splits)
    unlabeled = replace(unlabeled, has_class_indices=True, flip=manifest.flip, image_sizes=sizes)
    sources = []
    for task, section in manifest.tasks.items():
        field, class_count = _LABEL_FIELDS[task], len(section.classes)
        values = [getattr(entry, field) for entry in entries]
        if None in values:
            raise DataError(f"{file.name}: {entries[values.index(None)].image} has no `{field}` for {task}")
        source = replace(unlabeled, classes=section.classes, teacher=section.model_labelled_by)
        if task == "classification":
            source = replace(source, labels=np.array(values, np.int64))
        elif task == "detection":
            source = replace(source, boxes=_collect_boxes(entries))
        else:
            source = replace(source, masks=_load_masks(list(map(find_image, values)), check_cancelled))
        max_label = (source.class_boxes or source).labels.max(initial=0)
        if max_label >= class_count or (source.masks and class_count >= IGNORE_INDEX):
            raise DataError(f"{file.name}: {task} has {class_count:,} classes, but uses index {max_label}")
        labels = source.class_boxes.get_rarest_labels(class_count) if source.class_boxes else source.labels
        sources.append(replace(source, labels=labels))
    return sources


def get_entry_labels(source: Source, index: int, image_size: tuple[int, int]) -> dict[str, Any]:
    """Return the labels of the image at `index` in `source`, as fields of a `ManifestEntry`.

    A mask is returned as an image of `image_size` (width, height), which the caller must save.
    """
    if source.masks:
        return {"mask": Image.frombytes("L", image_size, source.masks.read(index, image_size[::-1]))}
    if boxes := source.boxes:
        rows = range(boxes.starts[index], boxes.starts[index + 1])
        objects = ([column[row].tolist() for column in boxes[1:]] for row in rows)
        return {"objects": [{"box": box, "label": label, "crowd": crowd} for box, label, crowd in objects]}
    return {"label": int(source.labels[index])}


def drop_unused_classes(entries: list[dict[str, Any]], task: TaskName, classes: list[str]) -> list[str]:
    """Return the `classes` of `task` that the manifest `entries` use, and renumber their labels in place.

    Segmentation keeps all its classes, because its labels are in mask files.
    """
    if task == "segmentation":
        return classes
    items = entries if task == "classification" else [item for entry in entries for item in entry["objects"]]
    new_labels = {old: new for new, old in enumerate(sorted({item["label"] for item in items}))}
    for item in items:
        item["label"] = new_labels[item["label"]]
    return [classes[old] for old in new_labels]


def merge_sources(first: Source, *others: Source) -> Source:
    """Return the images of `first` that occur in all `others`, with the labels of every source."""
    indices = [{other.get_name(index): index for index in range(len(other.labels))} for other in others]
    common = [i for i in range(len(first.labels)) if all(first.get_name(i) in by_name for by_name in indices)]
    if not common:
        raise DataError("no image has labels for every task; select one task with `data.task`")
    aligned = tuple(
        other.take(np.array([by_name[first.get_name(i)] for i in common]))
        for other, by_name in zip(others, indices, strict=True)
    )
    repairs = [repair for source in (first, *others) for repair in source.repairs]
    if excluded_count := max(len(source.labels) for source in (first, *others)) - len(common):
        repairs.append(f"Excluded {pluralize_count(excluded_count)} without labels for every task.")
    return replace(first.take(np.array(common)), others=aligned, repairs=list(dict.fromkeys(repairs)))


def _collect_boxes(entries: Sequence[ManifestEntry]) -> Boxes:
    objects = [item for entry in entries for item in entry.objects or ()]
    if not objects:
        raise DataError(f"{MANIFEST_NAME}: no image has a box")
    boxes = Boxes(
        np.cumsum([0, *(len(entry.objects or ()) for entry in entries)]),
        np.array([item.box for item in objects], np.float32),
        np.array([item.label for item in objects], np.int64),
        np.array([item.crowd for item in objects], bool),
    )
    if len(invalid_images := boxes.image_indices[(boxes.sizes <= 0).any(1)]):
        raise DataError(f"{MANIFEST_NAME}: a box of {entries[invalid_images[0]].image} has no area")
    return boxes


def _load_masks(files: Sequence[DataFile], check_cancelled: Callable[[], None]) -> Masks:
    """Scan the mask `files` for their classes. Their pixel values are class indices."""

    def list_labels(file: DataFile) -> list[int]:
        try:
            return [value for value in inspect_mask(file).values if value != IGNORE_INDEX]
        except BrokenImageError as error:
            raise DataError(f"cannot read {file.name}: {error}") from error

    boxes = Boxes.from_label_lists(list(map_in_threads(list_labels, files, check_cancelled)))
    return Masks(boxes, lambda index, size: read_mask(files[index], size).astype(np.uint8).tobytes())
