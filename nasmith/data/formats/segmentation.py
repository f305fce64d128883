"""Reads a segmentation dataset of images and mask files."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from nasmith.data.boxes import Boxes
from nasmith.data.files import DataFile
from nasmith.data.formats.annotations import AnnotatedImage, Annotations, try_read_header
from nasmith.data.formats.box_repair import infer_orientations
from nasmith.data.formats.class_lists import is_class_list
from nasmith.data.formats.detection import build_source
from nasmith.data.formats.image_index import ImageIndex
from nasmith.data.formats.mask_files import MaskInfo, inspect_mask, read_mask
from nasmith.data.formats.mask_pairs import pair_masks
from nasmith.data.formats.mask_values import build_class_map
from nasmith.data.formats.split_lists import apply_split_lists, find_split_lists
from nasmith.data.images import BrokenImageError, ImageGeometry
from nasmith.data.masks import IGNORE_INDEX, Masks
from nasmith.data.source import Source, format_names
from nasmith.errors import DataError
from nasmith.schemas.data import DataSpec
from nasmith.utils.parallel import map_in_threads

_ASPECT_TOLERANCE = 0.05
"""A mask is resized to its image if the logarithms of their aspect ratios differ by at most this value."""


def find_list_files(files: Sequence[DataFile]) -> list[DataFile]:
    """Return the class lists and the split lists among `files`."""
    return [*filter(is_class_list, files), *find_split_lists(files, "segmentation")]


def read_segmentation_dataset(
    images: Sequence[DataFile],
    masks: Sequence[DataFile],
    list_files: Sequence[DataFile],
    spec: DataSpec,
    check_cancelled: Callable[[], None],
) -> Source:
    """Pair `images` with `masks`, and read their classes and splits from `list_files` as `spec` requires."""
    pairs, orphans = pair_masks(images, masks)
    if not pairs:
        raise DataError(
            f"this is a segmentation dataset, but no mask name, such as {masks[0].name}, "
            f"matches an image name, such as {images[0].name}"
        )
    inspections = map_in_threads(_inspect_pair, list(pairs.items()), check_cancelled)
    results = dict(zip(pairs, inspections, strict=True))
    annotations, valid_results = Annotations(), dict[DataFile, tuple[ImageGeometry, MaskInfo]]()

    def validate_pair(image: DataFile, mask: DataFile) -> AnnotatedImage:
        if isinstance(result := results[image], str):
            raise ValueError(result)
        valid_results[image] = result
        return AnnotatedImage(image, [], mask, result[1].size)

    annotations.read_pairs(pairs, validate_pair)
    annotations.add_repair("Found no image for {}", [mask.name for mask in orphans], "mask")
    annotations.add_repair("Excluded {} with no mask", [image.name for image in images if image not in pairs])
    apply_split_lists(annotations, find_split_lists(list_files, "segmentation"), ImageIndex(images))
    if not (entries := annotations.images):
        raise DataError(
            f"the split lists name no image with a mask: {format_names([f.name for f in list_files])}"
        )
    headers, infos = zip(*(valid_results[entry.image] for entry in entries), strict=True)
    mask_infos = [(entry.annotation_file, info) for entry, info in zip(entries, infos, strict=True)]
    _validate_palettes(mask_infos)
    example_files = {value: mask.name for mask, info in mask_infos for value in info.values}
    class_map = build_class_map(example_files, list(filter(is_class_list, list_files)), spec.ignore)
    annotations.classes = class_map.classes
    blurred = [mask.name for mask, info in mask_infos if info.is_blurred]
    annotations.add_repair("Read {} with soft edges as binary", blurred, "mask")
    stored_flags, notes = infer_orientations(entries, headers, spec.exif, "masks")
    values, labels = np.array(list(class_map.labels.items())).T

    def read_labels(index: int, size: tuple[int, int]) -> bytes:
        mask, info = mask_infos[index]
        orientation = headers[index].orientation if stored_flags[index] else 1
        pixels = read_mask(mask, size, orientation, info.is_blurred)
        return bytes(labels.astype(np.uint8)[np.searchsorted(values, pixels).clip(max=len(values) - 1)].data)

    label_lists = [sorted({class_map.labels[v] for v in info.values} - {IGNORE_INDEX}) for info in infos]
    boxes = Boxes.from_label_lists(label_lists)
    is_voc = any("segmentationclass" in mask.name.lower() for mask in masks)
    source = build_source("voc" if is_voc else "masks", annotations, boxes, headers)
    return replace(source, masks=Masks(boxes, read_labels), notes=class_map.notes + notes)


def _inspect_pair(pair: tuple[DataFile, DataFile]) -> tuple[ImageGeometry, MaskInfo] | str:
    """Return the header and the mask summary of an (image, mask) `pair`, or the reason that it is invalid."""
    image, mask = pair
    try:
        info = inspect_mask(mask)
    except BrokenImageError as error:
        return str(error)
    width, height = info.size
    header = try_read_header(image) or ImageGeometry(width, height)
    aspect_errors = (abs(math.log(width * h / (height * w))) for w, h in (header[:2], header.upright_size))
    if min(aspect_errors) > _ASPECT_TOLERANCE:
        return f"it is {width}x{height}, but its image is {header.width}x{header.height}"
    return header, info


def _validate_palettes(mask_infos: Sequence[tuple[DataFile, MaskInfo]]) -> None:
    """Raise `DataError` if a palette index has different colors in `mask_infos`.

    PNG optimizers renumber each file's palette, after which its indices no longer identify classes.
    """
    first_occurrences: dict[int, tuple[tuple[int, ...], DataFile]] = {}
    for mask, info in mask_infos:
        for index, color in info.palette.items():
            first_color, first_mask = first_occurrences.setdefault(index, (color, mask))
            if first_color != color:
                raise DataError(
                    f"index {index} is {first_color} in {first_mask.name} and {color} in {mask.name}; "
                    "give the masks one palette, or save them as RGB or grayscale"
                )
