"""Reads COCO JSON annotations. Ids are local to a file, so classes are matched across files by name."""

import json
from collections.abc import Sequence
from typing import Any

from nasmith.data.files import DataFile, get_natural_sort_key
from nasmith.data.formats.annotations import AnnotatedImage, Annotations, Box
from nasmith.data.formats.image_index import ImageIndex, infer_split
from nasmith.data.formats.parsing import parse_number, parse_size, polygon_to_box, read_content
from nasmith.errors import DataError

_ImageRecord = tuple[str, tuple[float, float], list[Box] | None]
"""An image's path, declared size and boxes. The boxes are None if any of them is invalid."""


def read_coco(files: Sequence[DataFile], index: ImageIndex) -> Annotations:
    """Read the JSON `files` for the images in `index`."""
    annotations, seen = Annotations(), set[DataFile]()
    missing, duplicates, errors = [], [], list[str]()
    box_files = [file for file in files if not file.stem.lower().startswith(("person_keypoints", "captions"))]
    splits = {file: infer_split(file.parts) for file in box_files or files}
    # A file for the whole dataset may accompany the files of the splits, so it is read last.
    for file, split in sorted(splits.items(), key=lambda item: (item[1] is None, item[1])):
        try:
            classes, records = _read_json_file(file, errors)
        except (LookupError, TypeError, AttributeError) as error:
            cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
            raise DataError(f"{file.name} is not in the COCO format: {cause}") from error
        annotations.classes = list(dict.fromkeys(annotations.classes + classes))
        for path, declared_size, boxes in records:
            if not (image := index.find_by_path(path, file)):
                missing.append(path)
            elif image in seen:
                duplicates.append(f"{image.name} in {file.name}")
            else:
                seen.add(image)
                if boxes is not None:
                    annotations.images.append(AnnotatedImage(image, boxes, file, declared_size))
                if split is not None:
                    annotations.splits[image] = split
    annotations.add_repair("Could not find {} that the annotations name", missing)
    annotations.add_repair("Excluded the images of {} that could not be read", errors, "annotation")
    annotations.add_repair("Used only the first entry of {} listed more than once", duplicates)
    annotations.add_repair("Excluded {} with no annotations", [f.name for f in index.images if f not in seen])
    return annotations


def _read_json_file(file: DataFile, errors: list[str]) -> tuple[list[str], list[_ImageRecord]]:
    """Return the classes and the images in `file`, and append its invalid annotations to `errors`."""
    try:
        data = json.loads(read_content(file), object_hook=_drop_polygons)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{file.name} is not valid JSON: {error}") from error
    if not isinstance(data, dict) or not data.get("annotations"):  # Predictions, or an unlabeled split.
        return [], []
    names = _index_by_id(file, data, "categories", "name")
    paths = _index_by_id(file, data, "images", "file_name")
    boxes: dict[str, list[Box]] = {image_id: [] for image_id in paths}
    invalid_ids = set()
    for position, annotation in enumerate(data["annotations"], 1):
        image_id = _normalize_id(annotation.get("image_id"))
        try:
            if image_id not in boxes:
                raise ValueError(f"no image has the id {image_id}")
            boxes[image_id].append(_parse_box(annotation, names))
        except (ValueError, TypeError) as error:
            errors.append(f"number {position} of {file.name} ({error})")
            invalid_ids.add(image_id)
    if 5 * len(errors) > len(data["annotations"]) and invalid_ids:
        raise DataError(f"too many annotations are invalid, such as {errors[-1]}")
    # Roboflow lists the project's name as a category, which is the supercategory of all others.
    parents = {c.get("supercategory") for c in data["categories"] if c.get("supercategory") != c["name"]}
    unused_parents = parents - {box.class_name for image_boxes in boxes.values() for box in image_boxes}
    ordered_names = [names[key] for key in sorted(names, key=get_natural_sort_key)]
    classes = [name for name in ordered_names if name not in unused_parents]
    images = {_normalize_id(image["id"]): image for image in data["images"]}
    sizes = {key: parse_size(image.get("width"), image.get("height")) for key, image in images.items()}
    return classes, [(paths[key], sizes[key], None if key in invalid_ids else boxes[key]) for key in paths]


def _drop_polygons(entry: dict[str, Any]) -> dict[str, Any]:
    """Remove the polygons from `entry` if it has a box. They would take most of the memory."""
    if entry.get("bbox"):
        entry.pop("segmentation", None)
    return entry


def _normalize_id(value: object) -> str:
    return str(value).removesuffix(".0")


def _index_by_id(file: DataFile, data: dict[str, Any], section: str, field: str) -> dict[str, str]:
    """Map the id of each entry in `data[section]` to its `field`. `file` is named in errors."""
    values: dict[str, str] = {}
    for entry in data[section]:
        key, value = _normalize_id(entry["id"]), str(entry[field]).strip()
        if entry[field] is None or not value:
            raise DataError(f"{file.name}: the entry with the id {key} among the {section} has no {field}")
        if values.setdefault(key, value) != value:
            raise DataError(f"{file.name}: the {section} {values[key]!r} and {value!r} share the id {key}")
    return values


def _parse_box(annotation: dict[str, Any], class_names: dict[str, str]) -> Box:
    """Convert the box or the polygons of `annotation` to a box. `class_names` is keyed by category id."""
    if (category_id := _normalize_id(annotation.get("category_id"))) not in class_names:
        raise ValueError(f"no category has the id {category_id}")
    if bbox := annotation.get("bbox"):
        x, y, width, height = map(parse_number, bbox)
        xyxy = (x, y, x + width, y + height)
    elif isinstance(polygons := annotation.get("segmentation"), list) and polygons:
        xyxy = polygon_to_box([parse_number(value) for polygon in polygons for value in polygon])
    else:
        raise ValueError("it has neither a box nor a polygon")
    return Box(class_names[category_id], xyxy, annotation.get("iscrowd") in (1, "1"))
