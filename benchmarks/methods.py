"""The search methods that are compared on a table, and the loop that runs one."""

import warnings
from collections import deque
from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple, Protocol

from benchmarks.tables import Scenario
from nasmith.agents import Candidate, Result
from nasmith.search.loop import Search
from nasmith.space import Encoding
from nasmith.testing import resolve_agent

MAX_REJECTED_SUGGESTIONS = 20
"""After this many consecutive rejected suggestions, an Optuna sampler is given random networks."""


class Trial(NamedTuple):
    encoding: Encoding
    report_reward: Callable[[float], object]


class Method(Protocol):
    def ask(self, progress: float) -> Trial | None:
        """Return a trial of a new network within the limits, or None. `progress` is the budget fraction."""


class AgentMethod:
    def __init__(self, scenario: Scenario, seed: int, agent: str, settings: dict[str, Any]) -> None:
        self._search = Search(
            scenario.space, resolve_agent(agent), settings, seed=seed, limits=scenario.limits
        )
        self._rewards: dict[str, float] = {}

    def ask(self, progress: float) -> Trial | None:
        while (candidate := self._search.ask(progress)) and candidate.repeat:
            self._search.tell(Result(candidate, self._rewards[candidate.key]))
        return self._create_trial(candidate) if candidate else None

    def _create_trial(self, candidate: Candidate) -> Trial:
        def report_reward(reward: float) -> None:
            self._rewards[candidate.key] = reward
            self._search.tell(Result(candidate, reward))

        return Trial(candidate.encoding, report_reward)


class LargestFirst:
    def __init__(self, scenario: Scenario, seed: int) -> None:
        rng = Random(seed)
        ordered = sorted(scenario.largest_encodings, key=lambda pair: (-pair[0], rng.random()))
        self._encodings = (encoding for _, encoding in ordered)
        self._space, self._seen_keys = scenario.space, set[str]()

    def ask(self, progress: float) -> Trial | None:
        for encoding in self._encodings:
            if (key := self._space.key(encoding)) not in self._seen_keys:
                self._seen_keys.add(key)
                return Trial(encoding, lambda reward: None)
        return None


class OptunaMethod:
    """An Optuna sampler with default settings. Duplicates and networks over a limit use no trials."""

    def __init__(self, scenario: Scenario, seed: int, sampler: str) -> None:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        self._study = optuna.create_study(
            direction="maximize",
            sampler=optuna.samplers.GPSampler(seed=seed)
            if sampler == "gp"
            else optuna.samplers.TPESampler(seed=seed),
        )
        self._failed_state = optuna.trial.TrialState.FAIL
        self._scenario, self._rng = scenario, Random(seed)
        self._asked_keys: set[str] = set()
        self._rewards: dict[str, float] = {}

    def ask(self, progress: float) -> Trial | None:
        scenario, study = self._scenario, self._study
        for attempt in range(10_000):
            if attempt >= MAX_REJECTED_SUGGESTIONS:
                study.enqueue_trial({name: self._rng.choice(o) for name, o in scenario.decisions.items()})
            trial = study.ask()
            choices = {name: trial.suggest_categorical(name, o) for name, o in scenario.decisions.items()}
            encoding = scenario.decode(choices)
            key = scenario.space.key(encoding)
            if key not in self._asked_keys and scenario.is_within_limits(encoding):
                break
            if key in self._rewards:
                study.tell(trial, self._rewards[key])
            elif key in self._asked_keys or not self._rewards:
                study.tell(trial, state=self._failed_state)
            else:
                study.tell(trial, min(self._rewards.values()))
        else:
            return None
        self._asked_keys.add(key)

        def report_reward(reward: float) -> None:
            self._rewards[key] = reward
            study.tell(trial, reward)

        return Trial(encoding, report_reward)


def create_method(name: str, scenario: Scenario, seed: int, settings: dict[str, Any]) -> Method:
    if name in ("tpe", "gp"):
        return OptunaMethod(scenario, seed, name)
    if name == "largest":
        return LargestFirst(scenario, seed)
    return AgentMethod(scenario, seed, name, settings)


def run_method(scenario: Scenario, method: Method, seed: int, trial_count: int) -> list[float]:
    """Return, after each trial, the regret of the network with the best reward so far."""
    regrets: list[float] = []
    queue: deque[Trial] = deque()
    best_reward, regret = -float("inf"), float("inf")
    # With exact rewards the regret stays 0 once the optimum is found, so the run stops there.
    while len(regrets) < trial_count and (regret > 0 or scenario.get_run_accuracies):
        while len(queue) < scenario.max_pending and (ask_count := len(regrets) + len(queue)) < trial_count:
            if (trial := method.ask(ask_count / trial_count)) is None:
                break
            queue.append(trial)
        if not queue:
            break
        trial = queue.popleft()
        reward = scenario.get_reward(trial.encoding, seed)
        trial.report_reward(reward)
        if reward > best_reward:
            best_reward, regret = reward, scenario.optimum - scenario.get_accuracy(trial.encoding)
        regrets.append(round(regret, 4))
    return regrets + regrets[-1:] * (trial_count - len(regrets))
