"""Reads YOLO annotations: a text file for each image, with classes and splits in a YAML file or in lists."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from nasmith.data.files import DataFile
from nasmith.data.formats.annotations import AnnotatedImage, Annotations, Box
from nasmith.data.formats.image_index import ImageIndex, get_directory_key, infer_split, split_path
from nasmith.data.formats.parsing import parse_number, polygon_to_box, read_content, read_lines
from nasmith.data.formats.split_lists import SplitLists, apply_split_lists, find_split_lists
from nasmith.data.source import MAX_CLASSES, parse_split_name
from nasmith.errors import DataError, SpecError
from nasmith.utils.yaml_loader import parse_yaml

_CLASS_FILE_NAMES = ("classes.txt", "labels.txt", "_darknet.labels")
_NAMES_KEY = re.compile(rb"(^|[\r\n{,])[^\w\r\n]{0,80}names\W{0,80}:", re.IGNORECASE)
_MAX_YAML_BYTES = 2**20
_MAX_COORDINATE = 2
"""A normalized box may extend outside its image, but a coordinate beyond this value must be in pixels."""


def is_yolo_file(file: DataFile) -> bool:
    """Return whether `file` is a text file, a class list or a YAML file with the key `names`."""
    if file.suffix in (".yaml", ".yml"):
        return file.size <= _MAX_YAML_BYTES and bool(_NAMES_KEY.search(read_content(file)))
    return file.suffix == ".txt" or _is_class_file(file)


def _is_class_file(file: DataFile) -> bool:
    return file.suffix == ".names" or file.parts[-1].lower() in _CLASS_FILE_NAMES


def read_yolo(files: Sequence[DataFile], index: ImageIndex) -> Annotations:
    """Read the label files, class lists, split lists and YAML file in `files` for the images in `index`."""
    annotations, config = Annotations(is_normalized=True), _read_config(files)
    classes = _read_class_names(config, list(filter(_is_class_file, files)))
    text_files = [file for file in files if file.suffix == ".txt"]
    lists = {file: split for file, split in find_split_lists(files).items() if not index.find_by_stem(file)}
    annotations.splits, config_lists = _resolve_splits(config, text_files, index.images)
    lists |= config_lists
    pairs, orphans = index.pair_files([f for f in text_files if f not in lists and not _is_class_file(f)])
    annotations.read_pairs(pairs, partial(_read_label_file, classes, "kpt_shape" in config))

    label_directories = {file.parts[:-1] for file in pairs.values()}
    orphans = [f for f in orphans if f.parts[:-1] in label_directories and "readme" not in f.stem.lower()]
    annotations.add_repair("Found no image for {}", [file.name for file in orphans], "label file")
    image_directories = {image.parts[:-1] for image in pairs}
    background = [f for f in index.images if f not in pairs and f.parts[:-1] in image_directories]
    annotations.images += [AnnotatedImage(image, [], image) for image in background]
    annotations.add_repair("Treated {} with no label file as background", [f.name for f in background])
    unlabeled = [image.name for image in index.images if image.parts[:-1] not in image_directories]
    annotations.add_repair("Excluded {} in directories with no label files", unlabeled)
    apply_split_lists(annotations, lists, index)

    if not classes:
        labels = (int(box.class_name) for entry in annotations.images for box in entry.boxes)
        classes = list(map(str, range(max(labels, default=0) + 1)))
        annotations.repairs.append("Named the classes by index, as there is no data.yaml or classes.txt.")
    annotations.classes = list(dict.fromkeys(classes))
    return annotations


def _read_config(files: Sequence[DataFile]) -> dict[str, Any]:
    """Return the mapping in the least nested YAML file among `files`, with its keys in lowercase."""
    for file in sorted(files, key=lambda file: (len(file.parts), file.stem.lower() != "data")):
        if file.suffix in (".yaml", ".yml"):
            try:
                config = parse_yaml(read_content(file), file.name, keep_strings=True)
            except SpecError as error:
                raise DataError(str(error)) from error
            if isinstance(config, dict):
                return {str(key).lower(): value for key, value in config.items()}
    return {}


def _read_class_names(config: dict[str, Any], class_files: Sequence[DataFile]) -> list[str]:
    """Return `config["names"]`, or else the longest list in `class_files`. The others must be prefixes."""
    names = config.get("names")
    if isinstance(names, dict) and all(key.isdecimal() and int(key) < MAX_CLASSES for key in names):
        names_by_index = {int(key): name for key, name in names.items()}
        names = [names_by_index.get(i, str(i)) for i in range(max(names_by_index, default=-1) + 1)]
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        return [name.strip() for name in names]
    if names and not class_files:
        raise DataError("`names` in the YAML file must be a list of class names, or map indices to them")
    files_by_names = {tuple(filter(None, read_lines(file))): file for file in class_files}
    longest = max(files_by_names, key=len, default=())
    for other, file in files_by_names.items():
        if other != longest[: len(other)]:
            raise DataError(f"{file.name} and {files_by_names[longest].name} list different classes")
    return list(longest)


def _resolve_splits(
    config: dict[str, Any], text_files: Sequence[DataFile], images: Sequence[DataFile]
) -> tuple[dict[DataFile, int], SplitLists]:
    """Return the splits of the `images` whose directories `config` names, and the `text_files` it names."""
    split_lists: SplitLists = {}
    directories = {image.parts[:-1] for image in images}
    splits: dict[tuple[str, ...], int] = {}
    items = [(split, value) for key, value in config.items() if (split := parse_split_name(key)) is not None]
    for split, value in sorted(items, key=lambda item: item[0]):
        for path in value if isinstance(value, list) else [value]:
            parts = split_path(path) if isinstance(path, str) else [""]
            if matches := [file for file in text_files if file.parts[-1].casefold() == parts[-1].casefold()]:
                split_lists.setdefault(matches[0], split)
            elif key_suffix := get_directory_key(parts)[-1:]:
                for directory in directories:
                    if infer_split(directory) is None and get_directory_key(directory)[-1:] == key_suffix:
                        splits.setdefault(directory, split)
    return {image: splits[image.parts[:-1]] for image in images if image.parts[:-1] in splits}, split_lists


def _read_label_file(
    classes: Sequence[str], has_keypoints: bool, image: DataFile, file: DataFile
) -> AnnotatedImage:
    boxes = []
    for line_number, line in enumerate(read_lines(file), 1):
        try:
            if line.strip(",;") and not line.startswith("#"):
                boxes.append(_parse_box(line, classes, has_keypoints))
        except ValueError as error:
            raise ValueError(f"line {line_number}: {error}") from error
    return AnnotatedImage(image, boxes, file)


def _parse_box(line: str, classes: Sequence[str], has_keypoints: bool) -> Box:
    """Parse the box or polygon in `line`. If `classes` is empty, the class index becomes the class name."""
    # Commas are decimal separators only if another character separates the values.
    fields = re.sub(r";|,\s", " ", line).split()
    label, *values = map(parse_number, fields if len(fields) > 1 else line.strip(",").split(","))
    if label != int(label) or not 0 <= label < (len(classes) or MAX_CLASSES):
        raise ValueError(f"class {label:g} is not one of the {len(classes) or MAX_CLASSES:,} classes")
    if len(values) < 4:
        raise ValueError("a box needs a class, a center, a width and a height")
    if has_keypoints or len(values) <= 5:  # A fifth value is a confidence or a track id.
        x, y, width, height = values[:4]
        xyxy = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    else:
        xyxy = polygon_to_box(values)
    if max(map(abs, xyxy)) > _MAX_COORDINATE:
        raise ValueError("coordinates must be fractions of the image size, from 0 to 1, and not pixels")
    return Box(classes[int(label)] if classes else str(int(label)), xyxy)
