"""Tabular Q-learning as in BlockQNN (Zhong et al., CVPR 2018)."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import Annotated, Any, Literal

from pydantic import Field

from nasmith.agents import Agent, Context, Proposal, Request, Result
from nasmith.agents.moves import Trace, is_step_start, trace
from nasmith.agents.predictor import Predictor
from nasmith.agents.ranks import RewardRanks
from nasmith.config import Config
from nasmith.space import Choice, Decision, Encoding

PREDICTION_EPSILON = 0.5
"""The epsilon for predicted samples. They use no trials, so they can explore even late in a search."""

EpsilonStage = tuple[Annotated[float, Field(ge=0, le=1)], Annotated[float, Field(gt=0)]]


class QLearningConfig(Config):
    alpha: float = Field(0.1, gt=0, le=1, description="Learning rate.")
    gamma: float = Field(1.0, ge=0, le=1, description="Discount.")
    rewards: Literal["rank", "raw"] = Field("rank", description="Ranks run from -0.5 to 0.5.")
    initial_q: float = Field(0.0, description="The value of an action never tried.")
    batch: int = Field(1, ge=1, description="Results between replays.")
    updates: int = Field(8, ge=1, le=4096, description="Results drawn from memory in each replay.")
    epsilon: tuple[EpsilonStage, ...] = Field(
        ((1.0, 3), (0.7, 2), (0.5, 3), (0.3, 4), (0.2, 4), (0.1, 4)),
        min_length=1,
        description="Pairs of epsilon and duration. Durations are scaled to fill the budget.",
    )
    count_repeats: bool = Field(False, description="Count a repeated network as a sample, with its reward.")
    predictions: int = Field(0, ge=0, le=256, description="Predicted rewards to learn from per real one.")


class QTable:
    """Q(state, action), where an action is all the decisions of one step and the state is the last action.

    A state's actions form a tree with one level for each decision. A node holds the maximum value in its
    subtree, so the greedy action is found without listing the thousand actions of a late NSC layer.
    """

    def __init__(self, config: QLearningConfig) -> None:
        self._config = config
        self.nodes: dict[str, dict[Choice, float]] = {}

    def get_values(self, state: Trace, prefix: Trace, decision: Decision) -> list[float]:
        """Return, for each option of `decision`, the maximum Q of the actions that extend `prefix` by it."""
        q_values = self.nodes.get(self._get_node_key(state, prefix), {})
        return [q_values.get(option, self._config.initial_q) for option in decision.options]

    def update(self, actions: Sequence[Trace], reward: float) -> None:
        """Update the Q values of the T `actions` of an episode with the `reward` R.

        The target is R for the last action, and R/T plus the discounted next maximum for the others.
        """
        config, target = self._config, reward
        for index in reversed(range(len(actions))):
            state, action = actions[index - 1] if index else [], actions[index]
            value = None
            for depth in reversed(range(len(action))):
                decision, choice = action[depth]
                q_values = self.nodes.setdefault(self._get_node_key(state, action[:depth]), {})
                if value is None:
                    old_value = q_values.get(choice, config.initial_q)
                    value = (1 - config.alpha) * old_value + config.alpha * target
                q_values[choice] = value
                values = [q for option, q in q_values.items() if option in decision.options]
                value = max(values if len(values) == len(decision.options) else [*values, config.initial_q])
            target = reward / len(actions) + config.gamma * (value or 0.0)

    @staticmethod
    def _get_node_key(state: Trace, prefix: Trace) -> str:
        return repr([state[0][0].name if state else "", *[choice for _, choice in state + prefix]])


def split_actions(decisions: Trace) -> list[Trace]:
    """Split `decisions` into actions, one for each step."""
    actions: list[Trace] = []
    for decision, choice in decisions:
        if is_step_start(decision, actions[-1][-1][0] if actions else None):
            actions.append([])
        actions[-1].append((decision, choice))
    return actions


class QLearningAgent(Agent[QLearningConfig]):
    """BlockQNN's Q-learning, with reward shaping, experience replay and an epsilon schedule."""

    config_type = QLearningConfig

    def __init__(self, config: QLearningConfig, context: Context) -> None:
        super().__init__(config, context)
        self.table = QTable(config)
        self._predictor = Predictor(context)
        self._ranks = RewardRanks()

    @property
    def counts_repeats(self) -> bool:
        return self.config.count_repeats

    def get_epsilon(self, progress: float) -> float:
        # The 1e-12 prevents a rounding error from delaying a stage that starts exactly at `progress`.
        remaining = (progress + 1e-12) * sum(duration for _, duration in self.config.epsilon)
        for epsilon, duration in self.config.epsilon:
            remaining -= duration
            if remaining < 0:
                return epsilon
        return self.config.epsilon[-1][0]

    def propose(self, request: Request) -> Iterator[Proposal]:
        epsilon = self.get_epsilon(request.progress)
        while True:
            yield Proposal(self._sample_encoding(epsilon, request.rng), {"epsilon": epsilon})

    def _sample_encoding(self, epsilon: float, rng: Random) -> Encoding:
        state: Trace = []
        action: Trace = []
        is_exploring = False

        def choose(decision: Decision) -> Choice:
            nonlocal state, action, is_exploring
            if is_step_start(decision, action[-1][0] if action else None):
                state, action, is_exploring = action, [], rng.random() < epsilon
            options: Sequence[Choice] = decision.options
            if not is_exploring:
                values = self.table.get_values(state, action, decision)
                best = max(values)
                options = [option for option, value in zip(options, values, strict=True) if value == best]
            action.append((decision, rng.choice(options)))
            return action[-1][1]

        return self.space.sample(choose)

    def observe(self, result: Result) -> None:
        config, results = self.config, self._predictor.results
        self._predictor.add_results([result])
        self._ranks.add(result)
        rng = self.context.rng("replay", len(results))
        if len(results) % config.batch == 0:
            for replayed in rng.choices(results, k=config.updates):
                self._update_table(replayed)
        if config.predictions:
            encodings = [self._sample_encoding(PREDICTION_EPSILON, rng) for _ in range(config.predictions)]
            for predicted in self._predictor.predict_results(list(map(Proposal, encodings))):
                self._update_table(predicted)

    def _update_table(self, result: Result) -> None:
        reward = self._ranks.get_quantile(result) - 0.5 if self.config.rewards == "rank" else result.reward
        if reward is not None:
            self.table.update(split_actions(trace(self.space, result.candidate.encoding)), reward)

    def snapshot(self) -> Any:
        return {name: list(map(list, q_values.items())) for name, q_values in self.table.nodes.items()}

    def restore(self, results: Sequence[Result], snapshot: Any) -> None:
        self._predictor.add_results(results)
        self._ranks = RewardRanks(results)
        self.table.nodes = {name: dict(q_values) for name, q_values in snapshot.items()}
