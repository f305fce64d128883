from random import Random

import pytest

from nasmith.agents import Candidate, Result
from nasmith.agents.moves import trace
from nasmith.agents.plateaus import find_plateaus
from nasmith.agents.q_learning import QLearningConfig, QTable, split_actions
from nasmith.schemas.presets import BLOCKQNN_AGENT
from nasmith.search.loop import Search
from nasmith.space import make_space

SPACE = make_space("choices", {"decisions": {name: [0, 1, 2, 3] for name in "abcdefgh"}})
"""The sum of a random encoding's choices has a mean of 12 and a standard deviation of 3.2."""


def run_search(agent, trial_count, settings=None, max_pending=1, scale=1.0, warm_start_results=()):
    """Maximize the sum of the choices, and return that sum for each trial."""
    search, rng, pending, sums = Search(SPACE, agent, settings), Random(0), [], []
    for result in warm_start_results:
        search.tell(result)
    for trial in range(trial_count):
        pending.append(search.ask(trial / trial_count))
        sums.append(sum(pending[-1].encoding.values()))
        if len(pending) == max_pending:
            candidate = pending.pop(rng.randrange(max_pending))
            search.tell(Result(candidate, scale * sum(candidate.encoding.values())))
    return sums


@pytest.mark.parametrize("max_pending", [1, 8])
@pytest.mark.parametrize(("agent", "trial_count"), [("evolution", 120), ("q_learning", 200), ("ppo", 200)])
def test_late_trials_outperform_random_search(agent, trial_count, max_pending):
    assert sum(run_search(agent, trial_count, max_pending=max_pending)[-20:]) / 20 > 15.5


@pytest.mark.parametrize("max_pending", [1, 8])
def test_surrogate_finds_top_45_of_65536_within_50_trials(max_pending):
    assert max(run_search("surrogate", 50, max_pending=max_pending)) >= 22


@pytest.mark.parametrize("agent", ["surrogate", "evolution", "q_learning", "ppo"])
def test_proposals_are_invariant_to_reward_scale(agent):
    assert run_search(agent, 30, scale=2.0**-20) == run_search(agent, 30, scale=2.0**30)


@pytest.mark.parametrize("agent", ["q_learning", "ppo"])
def test_predictions_speed_up_reinforcement_learning(agent):
    assert sum(run_search(agent, 60, {"predictions": 8})[-20:]) > sum(run_search(agent, 60)[-20:])


def test_plateau_requires_nearby_ties_and_no_other_reward():
    def get_regions(**rewards):
        return find_plateaus(
            [(dict(zip("abc", name, strict=True)), reward) for name, reward in rewards.items()]
        )

    assert get_regions(xxx=1, xyx=1, xxz=1, yxx=2) == [{"a": {"x"}, "b": {"x", "y"}, "c": {"x", "z"}}]
    assert get_regions(xxx=1, xyx=1, xxz=1, xyz=2) == []
    assert get_regions(xxx=1, yyy=1) == []


def test_warm_start_improves_first_trial():
    source = Search(SPACE, "random", seed=9)
    candidates = [source.ask() for _ in range(40)]
    warm_start_results = [
        Result(Candidate(c.encoding, c.key), 100 * sum(c.encoding.values()), borrowed=True)
        for c in candidates
    ]
    assert run_search("surrogate", 1, warm_start_results=warm_start_results)[0] >= 22


def test_q_update_applies_blockqnn_reward_shaping():
    space, table = (
        make_space("nsc"),
        QTable(QLearningConfig(**{**BLOCKQNN_AGENT, "alpha": 1, "initial_q": 0})),
    )
    actions = split_actions(trace(space, space.parse("residual")))
    table.update(actions, 80)
    values = [
        max(table.get_values(actions[i - 1] if i else [], [], action[0][0]))
        for i, action in enumerate(actions)
    ]
    assert values == pytest.approx([80 + 16 * remaining_steps for remaining_steps in (4, 3, 2, 1, 0)])
