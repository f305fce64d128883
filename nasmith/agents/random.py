"""Random search."""

from collections.abc import Iterator

from nasmith.agents import Agent, Proposal, Request, Result
from nasmith.agents.moves import draw
from nasmith.config import Config


class RandomAgent(Agent[Config]):
    """Random search: each decision is uniform over its legal options."""

    def propose(self, request: Request) -> Iterator[Proposal]:
        while True:
            yield Proposal(draw(self.space, request.rng))

    def observe(self, result: Result) -> None:
        pass
