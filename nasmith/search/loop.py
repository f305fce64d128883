"""An in-memory search: runs an agent on a space, without duplicates and within limits.

The master, the Ray Tune searcher and the benchmarks all run agents through `Search`.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import chain, islice
from random import Random
from typing import Any

from nasmith import plugins
from nasmith.agents import Agent, Candidate, Context, Request, Result
from nasmith.agents.moves import draw, enumerate_encodings, estimate_encoding_count, mutate, trace
from nasmith.config import Config
from nasmith.errors import LimitError, SpecError
from nasmith.schemas.cost import Cost, Limits
from nasmith.space import Encoding, Space

MAX_PROPOSALS = 64
"""How many of an agent's proposals are tried for one candidate."""
WALK_COUNT, MAX_WALK_STEPS = 8, 300
"""The random walks that look for a candidate if no proposal is new and within the limits."""
MAX_ENUMERATED_ENCODINGS = 50_000
"""A space with up to this many encodings is enumerated before a search counts as exhausted."""


def parse_agent_config(name: str, settings: Mapping[str, Any]) -> Config:
    """Validate `settings` for the agent `name`, and add the defaults. Raises `SpecError`."""
    agent_class: type[Agent[Any]] = plugins.load_class("agent", name)
    return agent_class.config_type.parse(settings, "agent")


class Search:
    """An instance is not thread-safe, but separate instances may run in separate threads."""

    def __init__(
        self,
        space: Space[Any],
        agent: str | type[Agent[Any]] = "surrogate",
        settings: Mapping[str, Any] | None = None,
        *,
        seed: int = 0,
        limits: Limits | None = None,
        cost: Callable[[Encoding], Cost] | None = None,
    ) -> None:
        """`settings` configures `agent`. `cost` replaces `space.cost`, for example to estimate latency."""
        agent_class: type[Agent[Any]] = (
            plugins.load_class("agent", agent) if isinstance(agent, str) else agent
        )
        self.space, self.limits = space, limits or Limits()
        self._context = Context(space, seed, self.limits, cost or space.cost)
        self.agent = agent_class(agent_class.config_type.parse(settings or {}, "agent"), self._context)
        self._known_keys: set[str] = set()
        self._rewarded_keys: set[str] = set()
        self._pending: dict[str, Candidate] = {}
        self._pending_repeat_count = self._result_count = 0
        self._smallest_cost: Cost | None = None
        self._enumeration = map(self._create_candidate, enumerate_encodings(space))
        self._enumerated: list[Candidate] = []
        """The candidate at which the enumeration last stopped, if any."""
        self._key_count_at_exhaustion = -1

    def ask(self, progress: float = 0.0) -> Candidate | None:
        """Return the next candidate and mark it as pending, or None if the space is exhausted.

        `progress` is the fraction of the budget that is spent, from 0 to 1. Raises `LimitError` with the
        smallest cost seen if no architecture is within the limits.
        """
        # Each ask is seeded from counts, so there is no generator state to store for `restore`.
        rng = self._context.rng("ask", self._result_count, len(self._pending), self._pending_repeat_count)
        request = Request(rng, min(max(progress, 0.0), 1.0), tuple(self._pending.values()), self._known_keys)
        # An exhausted search is polled often, and must not repeat its most expensive lookup each time.
        is_exhausted = self._key_count_at_exhaustion == len(self._known_keys)
        if not is_exhausted and (candidate := self._find_candidate(request)):
            self.add_pending(candidate)
            return candidate
        self._key_count_at_exhaustion = len(self._known_keys)
        violations = self.limits.describe_violations(self._smallest_cost or Cost())
        if violations and not self._rewarded_keys and not self._pending:
            raise LimitError(f"no architecture fits the limits; in the smallest seen, {violations}")
        return None

    def add_pending(self, candidate: Candidate) -> None:
        """Mark `candidate`, which need not come from `ask`, as pending. Does nothing if its key is known."""
        if candidate.repeat:
            self._pending_repeat_count += 1
        elif candidate.key not in self._known_keys:
            self._known_keys.add(candidate.key)
            self._pending[candidate.key] = candidate

    def tell(self, result: Result) -> None:
        """Record `result`. Its candidate need not be pending."""
        if sanitized := self._record_result(result):
            self.agent.observe(sanitized)

    def snapshot(self) -> Any:
        """Return JSON data with which `restore` avoids a slow replay, or None if the agent needs none."""
        state = self.agent.snapshot()
        return None if state is None else {"told": self._result_count, "agent": state}

    def restore(self, results: Iterable[Result], pending: Iterable[Candidate], snapshot: Any = None) -> None:
        """Rebuild a new search from all `results` in the order told, and a `snapshot` from any point."""
        results = list(results)
        # A snapshot that is ahead of `results` includes results that were never stored, so it is ignored.
        if snapshot is not None and snapshot["told"] <= len(results):
            sanitized = filter(None, map(self._record_result, results[: snapshot["told"]]))
            self.agent.restore(list(sanitized), snapshot["agent"])
        for result in results[self._result_count :]:
            self.tell(result)
        for candidate in pending:
            self.add_pending(candidate)

    def _record_result(self, result: Result) -> Result | None:
        """Update the counts and key sets, and return `result` sanitized for the agent, or None to skip it."""
        self._result_count += 1
        candidate = result.candidate
        if result.reward is not None and not math.isfinite(result.reward):
            result = result._replace(reward=None)
        if result.borrowed:
            try:
                encoding = self.space.parse(candidate.encoding)
            except SpecError:
                return None  # the earlier job's space had other settings
            return result._replace(candidate=Candidate(encoding, candidate.key))
        self._known_keys.add(candidate.key)
        self._pending.pop(candidate.key, None)
        self._pending_repeat_count = max(self._pending_repeat_count - candidate.repeat, 0)
        if result.reward is not None:
            self._rewarded_keys.add(candidate.key)
        return result

    def _find_candidate(self, request: Request) -> Candidate | None:
        start = None
        for encoding, note in islice(self.agent.propose(request), MAX_PROPOSALS):
            candidate = self._create_candidate(encoding)._replace(note=note)
            if self._is_available(candidate):
                return candidate
            if self.agent.counts_repeats and candidate.key in self._rewarded_keys:
                is_exhausted = self._is_enumerable() and self._find_by_enumeration() is None
                return None if is_exhausted else candidate._replace(repeat=True)
            start = start or candidate
        for _ in range(1 if self._is_enumerable() else WALK_COUNT):
            start = start or self._create_candidate(draw(self.space, request.rng))
            if available := self._find_by_random_walk(start, request.rng):
                return available
            start = None
        return self._find_by_enumeration() if self._is_enumerable() else None

    def _find_by_random_walk(self, current: Candidate, rng: Random) -> Candidate | None:
        """Mutate `current` toward lower cost until it is within the limits, then freely until it is new."""
        get_ratio = self.limits.get_max_limit_ratio
        for _ in range(min(MAX_WALK_STEPS, self._encoding_count)):
            neighbor = self._create_candidate(mutate(self.space, trace(self.space, current.encoding), rng))
            if self._is_available(neighbor):
                return neighbor
            if get_ratio(neighbor.cost) <= max(get_ratio(current.cost), 1):
                current = neighbor
        return None

    def _find_by_enumeration(self) -> Candidate | None:
        """Return the first available candidate. Keys never become available again, so the scan resumes."""
        candidate = next(filter(self._is_available, chain(self._enumerated, self._enumeration)), None)
        self._enumerated = [candidate] if candidate else []
        return candidate

    def _create_candidate(self, encoding: Encoding) -> Candidate:
        cost = self._context.cost(encoding)
        self._smallest_cost = min(self._smallest_cost or cost, cost, key=self.limits.get_max_limit_ratio)
        return Candidate(encoding, self.space.key(encoding), cost)

    def _is_available(self, candidate: Candidate) -> bool:
        return candidate.key not in self._known_keys and self.limits.get_max_limit_ratio(candidate.cost) <= 1

    def _is_enumerable(self) -> bool:
        return self._encoding_count <= max(MAX_ENUMERATED_ENCODINGS, 20 * len(self._known_keys))

    @cached_property
    def _encoding_count(self) -> int:
        return estimate_encoding_count(self.space)
