"""Checks that any agent should pass. `python -m nasmith.testing module:Class` runs them."""

import pkgutil
from typing import Any

from nasmith import plugins
from nasmith.agents import Agent
from nasmith.errors import SpecError


def resolve_agent(name: str) -> type[Agent[Any]]:
    """Return the agent class for `name`, which is an entry point name or `module:Class`.

    This imports arbitrary modules, so `name` must never come from an HTTP request.
    """
    try:
        agent_class = pkgutil.resolve_name(name) if ":" in name else plugins.load_class("agent", name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SpecError(f"cannot load the agent {name}: {error}") from error
    if not (isinstance(agent_class, type) and issubclass(agent_class, Agent)):
        raise SpecError(f"{name} is not a subclass of nasmith.agents.Agent")
    return agent_class
