"""The agent interface: an agent proposes architectures and observes their results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from random import Random
from typing import Any, ClassVar, Generic, NamedTuple

from nasmith.config import Config
from nasmith.schemas.cost import Cost, Limits
from nasmith.space import ConfigT, Encoding, Space
from nasmith.utils.seeding import create_rng


class Candidate(NamedTuple):
    encoding: Encoding
    key: str
    cost: Cost = Cost()
    note: Mapping[str, Any] | None = None
    """The agent's JSON metadata, which is stored with the trial and returned with its result."""
    repeat: bool = False
    """Whether the network already has a reward. Only agents with `counts_repeats` get such candidates."""


class Result(NamedTuple):
    candidate: Candidate
    reward: float | None
    """None if the trial failed or exceeded a limit."""
    borrowed: bool = False
    """Whether this is a warm start result from an earlier job, whose rewards may have another scale."""


class Proposal(NamedTuple):
    encoding: Encoding
    note: Mapping[str, Any] | None = None


class Context(NamedTuple):
    """The values that are constant during a search."""

    space: Space[Any]
    seed: int
    limits: Limits
    cost: Callable[[Encoding], Cost]

    def rng(self, *labels: object) -> Random:
        """Return a generator that depends only on `seed` and `labels`."""
        return create_rng(self.seed, *labels)


class Request(NamedTuple):
    """A request for one candidate."""

    rng: Random
    progress: float
    """The fraction of the budget that is spent, from 0 to 1."""
    pending: Sequence[Candidate]
    """The candidates that were issued and have no result yet."""
    known: Container[str]
    """The keys of pending and finished candidates. `Search` skips a proposal with such a key."""


class Agent(ABC, Generic[ConfigT]):
    """Subclasses implement `propose` and `observe`. `Search` handles duplicates, limits and exhaustion.

    An agent is rebuilt by replaying its results, after a restart and when longer training revises them.
    Its state must therefore depend only on the results: `propose` may modify nothing but caches, and all
    randomness must come from `request.rng` or `context.rng`.
    """

    config_type: ClassVar[type[Config]] = Config

    def __init__(self, config: ConfigT, context: Context) -> None:
        self.config = config
        self.context = context
        self.space = context.space

    @abstractmethod
    def propose(self, request: Request) -> Iterable[Proposal]:
        """Yield proposals for `request` in order of preference. The sequence may be infinite.

        `Search` takes the first that is new and within the limits. If there is none, it mutates the first.
        """

    @abstractmethod
    def observe(self, result: Result) -> None:
        """Learn from `result`. Results arrive in any order, and may be for another agent's proposals."""

    @property
    def counts_repeats(self) -> bool:
        """Whether a proposed network that already has a reward counts as a sample and is not skipped."""
        return False

    def snapshot(self) -> Any:
        """Return the agent's state as JSON data for `restore`. Override it only if a replay is slow."""
        return None

    def restore(self, results: Sequence[Result], snapshot: Any) -> None:
        """Put a new agent in the state in which it had observed `results` and returned `snapshot`."""
        for result in results:
            self.observe(result)
