"""Detects the annotation format of a detection dataset, and reads the dataset."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nasmith.data.boxes import Boxes
from nasmith.data.files import IMAGE_SUFFIXES, DataFile
from nasmith.data.formats.annotations import Annotations, create_file_source, try_read_header
from nasmith.data.formats.box_repair import ExifMode, normalize_boxes
from nasmith.data.formats.coco import read_coco
from nasmith.data.formats.image_index import ImageIndex, infer_split
from nasmith.data.formats.split_lists import is_split_list
from nasmith.data.formats.voc import read_voc
from nasmith.data.formats.yolo import is_yolo_file, read_yolo
from nasmith.data.images import ImageGeometry
from nasmith.data.source import TRAIN, Source, format_names
from nasmith.errors import DataError

_PEEK_BYTES = 2**18
_PEEK_FILE_COUNT = 32
_VOC = re.compile(rb"<(\w+:)?(bndbox|polygon)>", re.IGNORECASE)
_YOLO = re.compile(rb"^(\xef\xbb\xbf)?[ \t]*\d+(\.0+)?([ \t,;]+-?[\d.]+(,\d+)?(e-?\d+)?){4}", re.MULTILINE)
_LABELME = re.compile(rb'"shape_type"\s*:')
_COCO = re.compile(rb'"(bbox|segmentation)"\s*:\s*[\[{]')
_READERS = {"voc": read_voc, "yolo": read_yolo, "coco": read_coco}


class AnnotationFiles(NamedTuple):
    format: str
    files: list[DataFile]
    """All the files that the format's reader needs, other than the images."""


def find_annotations(files: Sequence[DataFile]) -> AnnotationFiles | None:
    """Return the VOC, YOLO or COCO annotation files among `files`, or None if there are none."""
    images = [file for file in files if file.suffix in IMAGE_SUFFIXES]
    if not images:
        return None
    stems = {image.stem.casefold() for image in images}
    names = stems | {image.parts[-1].casefold() for image in images}

    def has_sidecar_files(suffix: str, pattern: re.Pattern[bytes]) -> bool:
        sidecars = [file for file in files if file.suffix == suffix and file.stem.casefold() in names]
        # A few annotation files do not turn class directories into a detection dataset.
        has_enough = 4 * len(sidecars) >= len(stems) or len({image.parts[:-1] for image in images}) == 1
        nonempty = [file for file in sidecars if file.size]
        sample = nonempty[:: len(nonempty) // _PEEK_FILE_COUNT + 1]
        return has_enough and any(_contains_pattern(file, pattern) for file in sample)

    if has_sidecar_files(".xml", _VOC):
        return AnnotationFiles("voc", [f for f in files if f.suffix == ".xml" or is_split_list(f)])
    if has_sidecar_files(".txt", _YOLO):
        return AnnotationFiles("yolo", list(filter(is_yolo_file, files)))
    json_files = [file for file in files if file.suffix == ".json" and file.stem.casefold() not in stems]
    if coco_files := [file for file in json_files if _contains_pattern(file, _COCO)]:
        return AnnotationFiles("coco", coco_files)
    if has_sidecar_files(".json", _LABELME):
        raise DataError("this is a detection dataset in the LabelMe format; export it as COCO, VOC or YOLO")
    return None


def _contains_pattern(file: DataFile, pattern: re.Pattern[bytes]) -> bool:
    """Return whether `pattern` occurs in the first or last `_PEEK_BYTES` of `file`."""
    with suppress(OSError), file.open() as stream:
        head = stream.read(_PEEK_BYTES)
        stream.seek(max(len(head), file.size - _PEEK_BYTES))
        return bool(pattern.search(head + stream.read(_PEEK_BYTES)))
    return False


def read_detection_dataset(
    inputs: AnnotationFiles, images: Sequence[DataFile], exif: ExifMode, check_cancelled: Callable[[], None]
) -> Source:
    """Read the boxes of `images` from the annotation files `inputs`. `exif` is the setting `data.exif`."""
    annotations = _READERS[inputs.format](inputs.files, ImageIndex(images))
    if not any(entry.boxes for entry in annotations.images):
        raise DataError(f"no image has a box. {' '.join(annotations.repairs)}".strip())
    optional_headers = []
    for entry in annotations.images:
        check_cancelled()
        optional_headers.append(header := try_read_header(entry.image))
        if not header:
            entry.boxes.clear()
    default_header = next(filter(None, optional_headers), ImageGeometry(1, 1))
    headers = [header or default_header for header in optional_headers]
    boxes, notes = normalize_boxes(annotations, headers, exif)
    return replace(build_source(inputs.format, annotations, boxes, headers), boxes=boxes, notes=notes)


def build_source(
    format: str, annotations: Annotations, boxes: Boxes, headers: Sequence[ImageGeometry]
) -> Source:
    """Return a source in `format` for `annotations.images`, which have the given `headers`.

    `boxes` only provide the labels that stratify the splits. The caller adds the boxes or the masks.
    """
    files = [entry.image for entry in annotations.images]
    directory_splits = {parts: infer_split(parts) for parts in {file.parts[:-1] for file in files}}
    splits = [annotations.splits.get(file, directory_splits[file.parts[:-1]]) or TRAIN for file in files]
    if len(set(splits)) == 1:  # A single split is the whole dataset, whatever its name.
        splits = [TRAIN] * len(splits)
    elif TRAIN not in splits:
        directories = format_names(sorted(map("/".join, directory_splits)))
        raise DataError(f"the dataset has validation and test images ({directories}) but no training images")
    labels = boxes.get_rarest_labels(len(annotations.classes))
    sizes = np.array([header.upright_size for header in headers])
    source = create_file_source(format, files, annotations.classes, labels, np.array(splits))
    return replace(source, has_class_indices=True, repairs=annotations.repairs, image_sizes=sizes)
