"""Proximal policy optimization with an LSTM controller, as in NAS-FPN (Ghiasi et al., CVPR 2019)."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import Field

from nasmith.agents import Agent, Context, Proposal, Request, Result
from nasmith.agents.moves import trace
from nasmith.agents.ranks import RewardRanks
from nasmith.config import Config


class PpoConfig(Config):
    hidden: int = Field(32, ge=1, le=512, description="Units in the LSTM.")
    learning_rate: float = Field(0.005, gt=0, le=1)
    batch: int = Field(10, ge=1, le=1024, description="Results between updates.")
    epochs: int = Field(3, ge=1, le=32, description="Gradient steps in an update.")
    clip: float = Field(0.2, gt=0, lt=1)
    entropy: float = Field(0.03, ge=0, le=10, description="The weight of the entropy bonus.")
    window: int = Field(50, ge=2, le=10_000, description="A reward is ranked among this many of the latest.")
    predictions: int = Field(0, ge=0, le=256, description="Predicted rewards to learn from per real one.")


class PpoAgent(Agent[PpoConfig]):
    """PPO with an LSTM controller that samples only legal choices."""

    config_type = PpoConfig

    def __init__(self, config: PpoConfig, context: Context) -> None:
        from nasmith.agents.policy import Policy
        from nasmith.agents.predictor import Predictor

        super().__init__(config, context)
        self._policy = Policy(context, config.hidden, config.learning_rate)
        self._predictor = Predictor(context)

    def propose(self, request: Request) -> Iterator[Proposal]:
        while True:
            yield self._policy.sample(request.rng)

    def observe(self, result: Result) -> None:
        config, results = self.config, self._predictor.results
        self._predictor.add_results([result])
        if len(results) % config.batch:
            return
        self._update_policy(results[-config.batch :], results[-max(config.window, config.batch) :])
        rng = self.context.rng("imagine", len(results))  # the label is part of the seed
        for _ in range(config.predictions):
            proposals = [self._policy.sample(rng) for _ in range(config.batch)]
            if predicted := self._predictor.predict_results(proposals):
                self._update_policy(predicted, predicted)

    def _update_policy(self, batch: Sequence[Result], window: Sequence[Result]) -> None:
        """Train on `batch`. An advantage is the reward's standardized quantile among `window`."""
        from nasmith.agents.policy import Episode

        ranks, episodes = RewardRanks(window), []
        baseline = sum(map(ranks.get_quantile, window)) / len(window)
        for result in batch:
            advantage = (ranks.get_quantile(result) - baseline) * 12**0.5  # quantiles have variance 1/12
            log_probs = (result.candidate.note or {}).get("log_probs")
            episodes.append(Episode(trace(self.space, result.candidate.encoding), advantage, log_probs))
        self._policy.update(episodes, self.config.epochs, self.config.clip, self.config.entropy)

    def snapshot(self) -> Any:
        return self._policy.snapshot()

    def restore(self, results: Sequence[Result], snapshot: Any) -> None:
        self._predictor.add_results(results)
        self._policy.restore(snapshot)
