"""Finds spaces, agents and heads by their entry points.

Names never resolve to import paths here: a job arrives over HTTP and must not choose what code runs.
"""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal

from nasmith.errors import SpecError

PluginType = Literal["space", "agent", "head"]


@cache
def list_installed(plugin_type: PluginType) -> dict[str, EntryPoint]:
    """Return the entry points of `plugin_type` by name, in alphabetical order."""
    return {point.name: point for point in sorted(entry_points(group=f"nasmith.{plugin_type}s"))}


def load_class(plugin_type: PluginType, name: str) -> Any:
    """Import and return the class of the plug-in `name`. Raises `SpecError` if it is not installed."""
    if name not in (points := list_installed(plugin_type)):
        raise SpecError(f"unknown {plugin_type} {name!r}; installed: {', '.join(points)}")
    return points[name].load()
