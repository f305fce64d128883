"""Maps the pixel values in a dataset's masks to classes."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nasmith.data.files import DataFile
from nasmith.data.formats.class_lists import COLOR_FLAG, ClassEntry, read_class_lists
from nasmith.data.masks import IGNORE_INDEX
from nasmith.data.source import format_names
from nasmith.errors import DataError

_VOID_NAME = re.compile(r"_*(un-?label+ed|void|ignored?)_*", re.IGNORECASE)
_BINARY_NAMES = {0: "background", 255: "foreground"}


class ClassMap(NamedTuple):
    classes: list[str]
    labels: dict[int, int]
    """The class index of each pixel value, or the ignore index, in ascending order of value."""
    notes: list[str]


def build_class_map(
    example_files: Mapping[int, str], class_lists: Sequence[DataFile], ignore: Sequence[int | str] | None
) -> ClassMap:
    """Assign a class to each pixel value, with the names in the files `class_lists` if there are any.

    `example_files` maps every value in the masks to the name of a file that contains it. `ignore` is the
    setting `data.ignore`. If it is None, void classes and the border value 255 are ignored.
    """
    values, (entries, list_name) = sorted(example_files), read_class_lists(class_lists)
    is_color = values[-1] >= COLOR_FLAG
    formatted = {value: _format_color(value) if is_color else str(value) for value in values}
    notes = []
    if is_color and entries and entries[0].color is None:
        entries, notes = [], [f"{list_name} lists no colors, so each class is named by its color code."]
    # Values such as 0, 128 and 255 are class indices scaled for display. Otherwise 255 marks a border.
    is_scaled = len(values) > 1 and np.allclose(values, np.linspace(0, 255, len(values)), atol=2)
    default_names = _BINARY_NAMES if values == list(_BINARY_NAMES) else formatted
    names = _match_names(values, entries, is_scaled) if entries else default_names
    if ignore is None:
        has_border = IGNORE_INDEX not in names if entries else not (is_color or is_scaled)
        ignore = [*filter(_VOID_NAME.fullmatch, names.values()), *[IGNORE_INDEX] * has_border]
    ignored_names = {item.casefold() for item in ignore if isinstance(item, str)}
    if unknown := ignored_names - set(map(str.casefold, names.values())):
        raise DataError(
            f"data.ignore: no class is named {min(unknown)}, only {format_names(list(names.values()))}"
        )
    ignored = {v for v in {*values, *names} if v in ignore or names.get(v, "").casefold() in ignored_names}
    if unnamed := [value for value in values if value not in names and value not in ignored]:
        raise DataError(
            f"{example_files[unnamed[0]]} has the value {formatted[unnamed[0]]}, which {list_name} does not "
            "name. List every class there, including the background, or add the value to `data.ignore`"
        )
    classes = list(dict.fromkeys(name for value, name in names.items() if value not in ignored))
    if not 2 <= len(classes) < IGNORE_INDEX:
        raise DataError(
            f"masks need 2 to {IGNORE_INDEX - 1} classes, but have {len(classes):,}: {format_names(classes)}"
        )
    if descriptions := [names.get(value) or formatted[value] for value in values if value in ignored]:
        notes.append(f"Pixels marked {format_names(descriptions)} are ignored; `data.ignore` overrides that.")
    labels = {value: IGNORE_INDEX if value in ignored else classes.index(names[value]) for value in values}
    return ClassMap(classes, labels, notes)


def _match_names(values: list[int], entries: list[ClassEntry], is_scaled: bool) -> dict[int, str]:
    """Map pixel values to the names in `entries`, by color, by rank among `values`, or by index."""
    by_color = {entry.color: entry.name for entry in entries if entry.color is not None}
    if values[-1] >= COLOR_FLAG or (is_scaled and set(values) <= by_color.keys()):
        return by_color
    names = {entry.mask_value: entry.name for entry in entries}
    classes = [name for name in names.values() if not _VOID_NAME.fullmatch(name)]
    if is_scaled and IGNORE_INDEX not in names and len(values) - len(classes) in (0, 1):
        return dict(zip(values, ["background", *classes][-len(values) :], strict=True))
    is_one_based = 0 in names and 0 not in values and len(names) in values and len(names) not in names
    names = {index + is_one_based: name for index, name in names.items()}
    return {0: "background", **names} if 0 in values else names


def _format_color(value: int) -> str:
    """Return the hexadecimal code of `value`, which is a packed color or a gray level."""
    return f"#{value - COLOR_FLAG if value >= COLOR_FLAG else value * 0x010101:06x}"
