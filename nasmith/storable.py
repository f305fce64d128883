"""Checks for values that JSON parsers accept, but that UTF-8, SQL text or strict JSON cannot represent."""

import math
import re

from nasmith.errors import SpecError

_INVALID_CHARACTER = re.compile("[\0\ud800-\udfff]")


def escape_text(text: str) -> str:
    """Return `text` with each NUL and surrogate replaced by its backslash escape."""
    return _INVALID_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def describe_invalid_text(text: str) -> str | None:
    """Return a message that names the first NUL or surrogate in `text`, or None if it has neither."""
    if not (match := _INVALID_CHARACTER.search(text)):
        return None
    cause = "a NUL character" if match[0] == "\0" else "a lone surrogate, which is not valid unicode"
    return f"{text!r:.60} contains U+{ord(match[0]):04X}, {cause}"


def check_storable(value: object, *path: object) -> None:
    """Raise `SpecError` with the key path of the first NUL, surrogate, NaN or infinity in `value`."""
    message = None
    if isinstance(value, str):
        message = describe_invalid_text(value)
    elif isinstance(value, float) and not math.isfinite(value):
        message = f"{value} is not a finite number"
    elif isinstance(value, dict):
        for key, item in value.items():
            check_storable(key, *path)
            check_storable(item, *path, key)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            check_storable(item, *path, index)
    if message:
        raise SpecError(f"{'.'.join(map(str, path))}: {message}" if path else message)
