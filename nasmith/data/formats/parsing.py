"""Parsing functions that the annotation readers share."""

import math
from collections.abc import Sequence

from nasmith.data.files import DataFile
from nasmith.errors import DataError

MAX_ANNOTATION_BYTES = 2**31


def read_content(file: DataFile) -> bytes:
    try:
        return file.read(MAX_ANNOTATION_BYTES)
    except OSError as error:
        raise DataError(f"cannot read {file.name}: {error.strerror or error}") from error


def read_lines(file: DataFile) -> list[str]:
    """Return the stripped lines of `file`. Empty lines are included, to preserve the line numbers."""
    try:
        return [line.strip() for line in read_content(file).decode("utf-8-sig").splitlines()]
    except UnicodeDecodeError as error:
        raise DataError(f"{file.name} is not UTF-8 text; save it as UTF-8") from error


def parse_number(value: object) -> float:
    """Convert `value` to a finite float, or raise `ValueError`. A string may have a decimal comma."""
    try:
        number = float(value.replace(",", ".") if isinstance(value, str) else value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{value!r:.40} is not a number")
    return number


def parse_size(width: object, height: object) -> tuple[float, float]:
    """Return `width` and `height` as numbers, or zeros if either is invalid."""
    try:
        return parse_number(width), parse_number(height)
    except ValueError:
        return 0, 0


def polygon_to_box(coordinates: Sequence[float]) -> tuple[float, float, float, float]:
    """Return the (left, top, right, bottom) of a polygon whose `coordinates` alternate between x and y."""
    if len(coordinates) < 4 or len(coordinates) % 2:
        raise ValueError(f"a polygon cannot have {len(coordinates)} coordinates")
    xs, ys = coordinates[::2], coordinates[1::2]
    return min(xs), min(ys), max(xs), max(ys)
