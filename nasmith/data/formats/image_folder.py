"""Reads the ImageFolder layout: a directory for each class, optionally inside a directory for each split."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nasmith.data.files import DataFile, get_natural_sort_key
from nasmith.data.formats.annotations import create_file_source
from nasmith.data.source import TRAIN, Source, format_names, parse_split_name, pluralize_count
from nasmith.errors import DataError

_LAYOUT_HINT = "put each class in its own directory, as in cat/1.jpg or train/cat/1.jpg"


class _Directory:
    """A directory `depth` levels below the dataset's root. `children` groups its `files` by subdirectory."""

    def __init__(self, depth: int, files: Sequence[DataFile]) -> None:
        self.depth, self.children = depth, dict[str, list[DataFile]]()
        for file in files:
            if len(file.parts) > depth + 1:
                self.children.setdefault(file.parts[depth], []).append(file)

    def get_child(self, name: str) -> "_Directory":
        return _Directory(self.depth + 1, self.children[name])

    def get_split_directory(self, name: str) -> "_Directory":
        """Return the child `name`, skipping wrapper directories as in train/train/ or train/images/."""
        child = self.get_child(name)
        match list(child.children):
            case [only] if only == name or only.lower() in ("images", "data"):
                return child.get_split_directory(only)
        return child


def read_image_folder(images: Sequence[DataFile]) -> Source:
    """Derive the classes and splits of `images` from their directories."""
    root = _Directory(0, images)
    # A single subdirectory, such as an archive's wrapper or train/, contains the whole dataset.
    while len(root.children) == 1 and (child := root.get_child(*root.children)).children:
        root = child

    by_split = defaultdict[int, dict[str, list[DataFile]]](lambda: defaultdict(list))
    for split, directory in _find_split_directories(root):
        for name, files in directory.children.items():
            by_split[split][name] += files
    if not (train := by_split[TRAIN]):
        examples = format_names([file.name for file in images])
        raise DataError(f"the images ({examples}) are in no class directories; {_LAYOUT_HINT}")

    canonical = {name.casefold(): name for name in train}
    rows = []
    for split, by_class in sorted(by_split.items()):
        names = {name: name if name in train else canonical.get(name.casefold(), name) for name in by_class}
        # A split that shares no class with the training split is unlabeled, as in test/unknown/.
        if any(name in train for name in names.values()):
            rows += [(file, split, names[name]) for name, files in by_class.items() for file in files]

    files = [file for file, _, _ in rows]
    included = {file.parts for file in files}
    excluded = [file.name for file in images if file.parts not in included]
    image_count = pluralize_count(len(excluded))
    repair = f"Excluded {image_count} in no class directory of a split: {format_names(excluded)}."
    classes = sorted({name for _, _, name in rows}, key=get_natural_sort_key)
    class_indices = {name: index for index, name in enumerate(classes)}
    labels, splits = np.array([(class_indices[name], split) for _, split, name in rows], np.int64).T.copy()
    source = create_file_source("folders", files, classes, labels, splits)
    return replace(source, repairs=[repair] if excluded else [])


def _find_split_directories(root: _Directory) -> list[tuple[int, _Directory]]:
    """Return each directory whose children are classes, with its split. That may be `root` itself.

    Names are not sufficient, because a class may be called `train` or `test_tube`.
    """
    splits = {name: split for name in root.children if (split := parse_split_name(name)) is not None}
    other_names = [name for name in root.children if name not in splits]
    directories = [(split, root.get_split_directory(name)) for name, split in splits.items()]
    has_nested_classes = any(len(directory.children) > 1 for _, directory in directories)
    distinct_splits = set(splits.values())
    is_mostly_splits = len(distinct_splits) > 1 and len(splits) >= len(other_names)
    if other_names and not has_nested_classes and not is_mostly_splits:
        return [(TRAIN, root)]
    if other_names and len(distinct_splits) == 1:
        raise DataError(
            f"{format_names(list(splits))} could be a split, or a class alongside "
            f"{format_names(other_names)}; rename it if it is a class, and otherwise use it as `data.path`"
        )
    if splits and TRAIN not in distinct_splits:
        raise DataError(f"the dataset has no train directory, only {format_names(list(splits))}")
    return directories
