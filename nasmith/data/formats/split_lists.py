"""Reads splits from text files that name one image on each line, as in VOC and Darknet."""

import re
from collections.abc import Sequence

from nasmith.data.files import DataFile
from nasmith.data.formats.annotations import Annotations
from nasmith.data.formats.image_index import ImageIndex
from nasmith.data.formats.parsing import read_lines
from nasmith.data.source import TRAIN, parse_split_name

SplitLists = dict[DataFile, int | None]
"""The split of each list file, which is None for `trainval`."""

_FILE_NAME = re.compile(r"(autosplit_)?(train(ing|val)?|val(id(ation)?)?|test(ing)?)\d*\.txt", re.IGNORECASE)
_VOC_TASKS = {"main", "segmentation", "layout", "action"}


def is_split_list(file: DataFile, voc_task: str = "main") -> bool:
    """Return whether `file` is a split list outside the directories of VOC tasks other than `voc_task`."""
    is_other_task = any(name.lower() in _VOC_TASKS - {voc_task} for name in file.parts[-2:-1])
    return bool(_FILE_NAME.fullmatch(file.parts[-1])) and not is_other_task


def find_split_lists(files: Sequence[DataFile], voc_task: str = "main") -> SplitLists:
    return {file: parse_split_name(file.stem) for file in files if is_split_list(file, voc_task)}


def apply_split_lists(annotations: Annotations, split_lists: SplitLists, index: ImageIndex) -> None:
    """Add the assignments in `split_lists` to `annotations`, resolving their paths with `index`.

    An image in several lists gets the earliest split, so that no training image is evaluated. If there is a
    training list, unlisted images in the directories of listed ones are removed.
    """
    missing, duplicates, has_train_list = [], [], False
    for file, split in sorted(split_lists.items(), key=lambda item: (item[1] is None, item[1])):
        for line in filter(None, read_lines(file)):
            if not (image := index.find_by_path(line, file) or index.find_by_path(line.split()[0], file)):
                missing.append(f"{line} in {file.name}")
                continue
            has_train_list |= not split
            if annotations.splits.setdefault(image, split or TRAIN) != split and split is not None:
                duplicates.append(image.name)
    annotations.add_repair("Found no image for {} of the split lists", missing, "line")
    annotations.add_repair("Kept {} listed in several splits in the earliest only", duplicates)
    if has_train_list:
        directories = {image.parts[:-1] for image in annotations.splits}
        unlisted = {entry.image for entry in annotations.images} - annotations.splits.keys()
        excluded = {image for image in unlisted if image.parts[:-1] in directories}
        annotations.add_repair("Excluded {} that no split list names", sorted(f.name for f in excluded))
        annotations.images = [entry for entry in annotations.images if entry.image not in excluded]
