"""Profiles the networks of a space."""

from typing import Any

from nasmith.schemas.cost import Cost
from nasmith.space import Encoding, Space


def profile_network(space: Space[Any], encoding: Encoding) -> Cost:
    """Build the network of `encoding`, and return its cost as counted in a forward pass."""
    from nasmith.models.profiling import profile_module  # imports torch

    cost = profile_module(lambda: space.build(encoding), space.get_input_spec(encoding).size)[0]
    return cost._replace(family=space.cost(encoding).family)


def get_or_profile_cost(space: Space[Any], encoding: Encoding) -> Cost:
    """Return the cost that `space` computes for `encoding`, or the profiled cost if that is incomplete."""
    cost = space.cost(encoding)
    return profile_network(space, encoding) if cost.params is None or cost.macs is None else cost
