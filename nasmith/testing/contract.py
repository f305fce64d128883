"""The service's requirements for every agent on every space. A failed check raises `AssertionError`."""

import json
import math
from collections.abc import Callable, Mapping
from random import Random
from typing import Any, NamedTuple

from nasmith.agents import Agent, Candidate, Result
from nasmith.agents.moves import draw, enumerate_encodings
from nasmith.schemas.cost import Limits
from nasmith.search.loop import Search
from nasmith.space import make_space

TRIAL_COUNT = 24
_DECISIONS = {
    "depth": [1, 2, 3, 4, 5],
    "op": ["a", "b", "c"],
    "rate": [0.1, 0.3, None],
    "bias": [True, False],
}
SPACES: dict[str, dict[str, Any]] = {
    "nsc": {"max_layers": 8},
    "cell": {},
    "choices": {"decisions": _DECISIONS},
    "nas_fpn": {"backbone": "test_resnet", "pretrained": False},
    "backbone": {"models": ["resnet18", "mobilenetv3_small_100"], "pretrained": False},
}
TINY_SPACES: dict[str, dict[str, Any]] = {
    "nsc": {"max_layers": 2},
    "cell": {"nodes": 2},
    "choices": {"decisions": {"a": [1, 2], "b": ["x"], "c": [True, False]}},
    "backbone": {"models": ["resnet18"], "sizes": [64], "pretrained": False},
}
"""Settings with which a space has only a few architectures. `nas_fpn` has none, and uses `choices`."""


class ContractCase(NamedTuple):
    agent: type[Agent[Any]]
    settings: Mapping[str, Any]
    space: str

    def create_search(self, *, tiny: bool = False, seed: int = 0, limits: Limits | None = None) -> Search:
        spaces = TINY_SPACES if tiny else SPACES
        name = self.space if self.space in spaces else "choices"
        return Search(make_space(name, spaces[name]), self.agent, self.settings, seed=seed, limits=limits)


def _run_trials(
    search: Search,
    trial_count: int = TRIAL_COUNT,
    max_pending: int = 1,
    get_reward: Callable[[Candidate], float | None] = lambda candidate: Random(candidate.key).random(),
) -> list[Result]:
    """Run up to `trial_count` trials. If `max_pending` is over 1, results are told out of order."""
    results: list[Result] = []
    pending: list[Candidate] = []
    rng = Random(0)
    while len(results) < trial_count:
        while len(pending) < min(max_pending, trial_count - len(results)):
            if (candidate := search.ask((len(results) + len(pending)) / trial_count)) is None:
                break
            pending.append(candidate)
        if not pending:
            break
        candidate = pending.pop(rng.randrange(len(pending)))
        results.append(Result(candidate, get_reward(candidate)))
        search.tell(results[-1])
    return results


def _round_trip_json(value: Any) -> Any:
    return json.loads(json.dumps(value, allow_nan=False))


def _get_new_keys(results: list[Result]) -> list[str]:
    return [result.candidate.key for result in results if not result.candidate.repeat]


def check_candidates_are_valid_and_unique(case: ContractCase) -> None:
    results = _run_trials(search := case.create_search(), max_pending=5)
    assert len(results) == TRIAL_COUNT, f"the search ended after {len(results)} of {TRIAL_COUNT} trials"
    for encoding in (result.candidate.encoding for result in results):
        assert search.space.parse(_round_trip_json(encoding)) == encoding, f"invalid encoding {encoding}"
    assert len(set(keys := _get_new_keys(results))) == len(keys), "ask() returned a duplicate key"


def check_search_continues_after_failed_trials(case: ContractCase) -> None:
    rewards = iter([None] * 10 + [0.5, 0.5, math.nan, None, -1e100, 1e100, math.inf, 0.0] * TRIAL_COUNT)
    assert len(_run_trials(case.create_search(), get_reward=lambda _: next(rewards))) == TRIAL_COUNT


def check_restored_agent_matches_original(case: ContractCase) -> None:
    results = _run_trials(original := case.create_search(), TRIAL_COUNT // 2, max_pending=3)
    snapshot = _round_trip_json(original.snapshot())
    results += _run_trials(original, TRIAL_COUNT // 4)
    pending = [candidate for _ in range(2) if (candidate := original.ask(0.8))]
    stored_results = []
    for candidate, reward, _ in results:
        encoding, note = _round_trip_json([candidate.encoding, candidate.note and dict(candidate.note)])
        stored_results.append(Result(candidate._replace(encoding=encoding, note=note), reward))
    expected = _get_new_keys(_run_trials(original, 3))
    for stored_snapshot in [None] if snapshot is None else [None, snapshot]:
        (restored := case.create_search()).restore(stored_results, pending, stored_snapshot)
        assert _get_new_keys(_run_trials(restored, 3)) == expected, "state must depend only on the results"


def check_budget_smaller_than_batch_is_used(case: ContractCase) -> None:
    assert len(_run_trials(case.create_search(), 2, max_pending=8)) == 2


def check_search_ends_when_space_is_exhausted(case: ContractCase) -> None:
    search = case.create_search(tiny=True)
    all_keys = {search.space.key(encoding) for encoding in enumerate_encodings(search.space)}
    assert sorted(_get_new_keys(_run_trials(search, 1000, max_pending=2))) == sorted(all_keys)
    assert search.ask() is None


def check_seed_determines_trials(case: ContractCase) -> None:
    first, second, other = (_get_new_keys(_run_trials(case.create_search(seed=n), 14)) for n in (1, 1, 2))
    assert first == second, "equal seeds gave different trials; use `request.rng` for randomness"
    assert first != other, "seeds 1 and 2 gave the same trials"


def check_candidates_are_within_limits(case: ContractCase) -> None:
    space, rng = make_space(case.space, SPACES[case.space]), Random(0)
    if sizes := sorted(filter(None, (space.cost(draw(space, rng)).params for _ in range(30)))):
        results = _run_trials(case.create_search(limits=Limits(params=sizes[12])), 10)
        assert len(results) == 10 and all((r.candidate.cost.params or 0) <= sizes[12] for r in results)


def check_external_results_are_accepted(case: ContractCase) -> None:
    search, rng = case.create_search(), Random(1)
    for is_warm_start in (True, True, True, False):
        encoding = draw(search.space, rng)
        external = Candidate(encoding, search.space.key(encoding), search.space.cost(encoding))
        search.tell(Result(external, 100 * rng.random(), borrowed=is_warm_start))
    assert external.key not in _get_new_keys(_run_trials(search, 10))


CHECKS = [function for name, function in globals().items() if name.startswith("check_")]
