"""Samples, mutates and enumerates the encodings of any space, using only its sequence of decisions."""

import math
from collections.abc import Callable, Iterator, Mapping
from random import Random
from typing import Any

from nasmith.schemas.cost import Cost, Limits
from nasmith.space import Choice, Chooser, Decision, Encoding, Space

Trace = list[tuple[Decision, Choice]]
"""The decisions that produce an encoding, each with its choice."""


def sample_with_trace(space: Space[Any], choose: Chooser) -> tuple[Encoding, Trace]:
    """Return the encoding that `choose` selects from `space`, and its trace."""
    decisions: Trace = []

    def record_choice(decision: Decision) -> Any:
        decisions.append((decision, choice := choose(decision)))
        return choice

    return space.sample(record_choice), decisions


def trace(space: Space[Any], encoding: Encoding) -> Trace:
    """Return the decisions that produce `encoding` in `space`, each with its choice."""
    choices = space.choices(encoding)
    return sample_with_trace(space, lambda decision: choices[decision.name])[1]


def draw(space: Space[Any], rng: Random) -> Encoding:
    """Return an encoding of `space` in which each choice is drawn uniformly with `rng`."""
    return space.sample(lambda decision: rng.choice(decision.options))


def select_starts(space: Space[Any], limits: Limits, get_cost: Callable[[Encoding], Cost]) -> list[Encoding]:
    """Return the largest encoding within `limits` of each of the start families of `space` that has one."""
    largest = (
        next((e for e in reversed(family) if limits.get_max_limit_ratio(get_cost(e)) <= 1), None)
        for family in space.list_start_families()
    )
    return [encoding for encoding in largest if encoding is not None]


def is_step_start(decision: Decision, previous: Decision | None) -> bool:
    return previous is None or decision.step is None or decision.step != previous.step


def apply_changes(space: Space[Any], parent: Trace, changes: Mapping[str, Choice], rng: Random) -> Encoding:
    """Return the encoding of `parent` with the choices in `changes`, which is keyed by decision name.

    A decision that is new, or whose choice is no longer legal, is drawn with `rng`.
    """
    choices = {decision.name: choice for decision, choice in parent} | dict(changes)
    last_choice = parent[-1][1] if parent else None
    previous: Decision | None = None

    def choose(decision: Decision) -> Choice:
        nonlocal previous
        may_terminate = decision.step is not None and is_step_start(decision, previous)
        previous = decision
        if decision.name in choices:
            if choices[decision.name] in decision.options:
                return choices[decision.name]
        elif may_terminate and last_choice in decision.options and rng.random() < 0.75:
            # A child longer than `parent` usually terminates at once, or one change would add random steps.
            return last_choice
        return rng.choice(decision.options)

    return space.sample(choose)


def mutate(space: Space[Any], route: Trace, rng: Random) -> Encoding:
    """Return the encoding of `route`, a result of `trace`, with one choice changed at random."""
    changes = {}
    if mutable := [(decision, choice) for decision, choice in route if len(decision.options) > 1]:
        decision, choice = rng.choice(mutable)
        changes[decision.name] = rng.choice([option for option in decision.options if option != choice])
    return apply_changes(space, route, changes, rng)


def enumerate_encodings(space: Space[Any]) -> Iterator[Encoding]:
    """Yield every encoding of `space` once, in lexicographic order of the option indices."""
    indices: list[int] = []
    while True:
        # Each decision consumes one index, and those after the last index take their first option.
        encoding, decisions = sample_with_trace(space, lambda d: d.options[indices.pop(0) if indices else 0])
        yield encoding
        while decisions and decisions[-1][1] == decisions[-1][0].options[-1]:
            decisions.pop()
        if not decisions:
            return
        indices[:] = [decision.options.index(choice) for decision, choice in decisions]
        indices[-1] += 1


def sample_reference_encodings(space: Space[Any], count: int) -> list[tuple[Encoding, Trace]]:
    """Return `count` random encodings with their traces. They are the same in every search of `space`."""
    rng = Random(0)
    return [sample_with_trace(space, lambda decision: rng.choice(decision.options)) for _ in range(count)]


def collect_decisions(space: Space[Any], sample_count: int = 128) -> dict[str, list[Choice]]:
    """Return, by decision name, every option that occurs in `sample_count` reference encodings."""
    options_by_name: dict[str, dict[Choice, None]] = {}
    samples = sample_reference_encodings(space, sample_count)
    # Deduplicating by identity first avoids hashing the options of a reused decision for every sample.
    decisions = {id(decision): decision for _, pairs in samples for decision, _ in pairs}
    for decision in dict.fromkeys(decisions.values()):
        options_by_name.setdefault(decision.name, {}).update(dict.fromkeys(decision.options))
    return {name: list(options) for name, options in options_by_name.items()}


def estimate_encoding_count(space: Space[Any], sample_count: int = 64) -> int:
    """Return Knuth's estimate of the number of encodings, which is exact for independent decisions."""
    traces = (pairs for _, pairs in sample_reference_encodings(space, sample_count))
    return sum(math.prod(len(decision.options) for decision, _ in pairs) for pairs in traces) // sample_count
