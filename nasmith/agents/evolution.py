"""Regularized evolution (Real et al., AAAI 2019)."""

from collections import deque
from collections.abc import Iterator

from pydantic import Field

from nasmith.agents import Agent, Context, Proposal, Request, Result
from nasmith.agents.moves import draw, mutate, trace
from nasmith.agents.ranks import RewardRanks
from nasmith.config import Config


class EvolutionConfig(Config):
    population: int = Field(10, ge=1, le=10_000, description="How many of the latest results may be parents.")
    tournament: int = Field(3, ge=1, le=10_000, description="How many of them compete for each child.")


class EvolutionAgent(Agent[EvolutionConfig]):
    """Regularized evolution: mutates a tournament's winner, and discards the oldest result."""

    config_type = EvolutionConfig

    def __init__(self, config: EvolutionConfig, context: Context) -> None:
        super().__init__(config, context)
        self._population: deque[Result] = deque(maxlen=config.population)
        self._warm_start_results: list[Result] = []
        self._ranks = RewardRanks()

    def propose(self, request: Request) -> Iterator[Proposal]:
        rng, size = request.rng, self.config.population
        # The best warm start results complete the population until this search has enough results.
        population = [*self._population, *self._warm_start_results][:size]
        while len(population) < size:
            yield Proposal(draw(self.space, rng))
        while True:
            tournament = rng.sample(population, min(self.config.tournament, size))
            parent = max(tournament, key=self._ranks.get_quantile).candidate
            child = mutate(self.space, trace(self.space, parent.encoding), rng)
            yield Proposal(child, {"parent": parent.key})

    def observe(self, result: Result) -> None:
        if result.reward is None:
            return
        self._ranks.add(result)
        if result.borrowed:
            ranked = sorted([*self._warm_start_results, result], key=self._ranks.get_quantile, reverse=True)
            self._warm_start_results = ranked[: self.config.population]
        else:
            self._population.append(result)
