"""Reads the file that lists the classes of a segmentation dataset."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from nasmith.data.files import DataFile
from nasmith.data.formats.parsing import read_lines
from nasmith.errors import DataError

COLOR_FLAG = 1 << 24
"""Added to a 24-bit RGB color to distinguish it from an index. A gray is represented by its level instead."""

_FILE_NAME = re.compile(
    r"_?(class(es)?([-_]?(names|list|dict|colou?rs))?|labels?([-_]?(map|names|colou?rs))?)\.(txt|csv)|.+\.names",
    re.IGNORECASE,
)
_CHANNELS = ("r", "red", "g", "green", "b", "blue")


class ClassEntry(NamedTuple):
    name: str
    mask_value: int
    color: int | None


def is_class_list(file: DataFile) -> bool:
    return bool(_FILE_NAME.fullmatch(file.parts[-1]))


def read_class_lists(files: Sequence[DataFile]) -> tuple[list[ClassEntry], str]:
    """Return the classes that `files` list, and the name of the file used, preferring one with colors.

    A dataset may have a copy of the list in each split. Raises `DataError` if the class names differ.
    """
    lists = [(entries, file.name) for file in files if (entries := _read_class_list(file))]
    for entries, file_name in lists[1:]:
        if [entry.name for entry in entries] != [entry.name for entry in lists[0][0]]:
            raise DataError(f"{lists[0][1]} and {file_name} list different classes; remove one")
    return max(lists, key=lambda item: item[0][0].color is not None, default=([], ""))


def _read_class_list(file: DataFile) -> list[ClassEntry]:
    """Parse `file`, which has a class name on each line with an optional index and an optional color."""
    # LabelMe gives `__ignore__` the index -1.
    lines = (line for line in read_lines(file) if line.strip(",;\t") and line != "__ignore__")
    rows = [_split_fields(line) for line in lines if not line.startswith("#")]
    if len(rows) > 1 and not any(map(_is_number, rows[0])) and any(map(_is_number, rows[1])):
        rows = [_select_fields(rows[0], row) for row in rows[1:]]
    elif len(rows) == 1 and not any(map(_is_number, rows[0])):
        rows = [[name] for name in rows[0]]
    entries = []
    for row_index, row in enumerate(rows):
        numbers = [int(float(field)) for field in row if _is_number(field)]
        if len(numbers) != sum(map(_is_number, rows[0])) or len(numbers) not in (0, 1, 3, 4):
            raise DataError(
                f"{file.name} has the line {' '.join(row)!r:.80}; give every line only a name, or "
                "every line a name with an integer index or an RGB color"
            )
        value = numbers[0] if len(numbers) in (1, 4) else row_index
        name = ", ".join(field for field in row if field and not _is_number(field)) or str(value)
        entries.append(ClassEntry(name, value, _pack_color(*numbers[-3:]) if len(numbers) > 1 else None))
    return entries


def _split_fields(line: str) -> list[str]:
    """Split `line` at delimiters. A space is a delimiter only after the leading numbers of a field."""
    fields: list[str] = []
    for field in re.split(r"[,;:=\t]", line):
        words = field.strip(" \"'").split()
        name_start = next((index for index, word in enumerate(words) if not _is_number(word)), len(words))
        fields += words[:name_start] + [" ".join(words[name_start:])] * (name_start < len(words) or not words)
    return fields


def _select_fields(header: list[str], row: list[str]) -> list[str]:
    """Return the class name and the numbers in `row`, with the color last and in RGB order by `header`."""
    if len(header) != len(row):
        return row
    cells = list(zip(map(str.lower, header), row, strict=True))
    cells.sort(key=lambda cell: _CHANNELS.index(cell[0]) if cell[0] in _CHANNELS else -1)
    texts = [(title, text) for title, text in cells if not _is_number(text) and title not in _CHANNELS]
    names = [text for title, text in texts if re.search("name|class|label", title)] or [t for _, t in texts]
    return names[:1] + [text for _, text in cells if _is_number(text)]


def _is_number(field: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,9}(\.0+)?", field))


def _pack_color(red: int, green: int, blue: int) -> int:
    return red if red == green == blue else COLOR_FLAG + (red << 16) + (green << 8) + blue
