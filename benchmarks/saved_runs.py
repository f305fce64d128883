"""Saves the result of each run, so that a long benchmark can resume."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any


def load_or_compute(path: Path, compute: Callable[[], Any]) -> Any:
    """Return the JSON value in `path`, first writing the result of `compute` there if it is missing."""
    if not path.exists():
        path.with_suffix(".part").write_text(json.dumps(compute()))
        path.with_suffix(".part").replace(path)
    return json.loads(path.read_text())
