from random import Random

import pytest

from nasmith.agents import Result
from nasmith.agents.moves import draw
from nasmith.schemas.data import Problem
from nasmith.search.loop import Search
from nasmith.space import make_space


@pytest.mark.parametrize(("size", "expected_stage_count"), [(8, 3), (32, 3), (128, 4)])
def test_each_stage_has_four_decisions(size, expected_stage_count):
    space = make_space("stages", {}, Problem(10, (size, size)))
    assert all(len(space.parse(start)) == 4 * expected_stage_count for start in space.starts())


def test_fill_gives_networks_similar_costs():
    space, rng = make_space("stages", {"fill": {"work": "100M", "widest": 256}}), Random(0)
    works = sorted(space.cost(draw(space, rng)).work for _ in range(30))
    assert works[3] > 60e6 and works[-3] <= 100e6


def test_width_and_repeats_scale_an_encoding():
    start = make_space("stages").starts()[0]
    base, wide, deep = (
        make_space("stages", each).cost(start) for each in ({}, {"width": 64}, {"repeats": 2})
    )
    assert wide.params == pytest.approx(4 * base.params, rel=0.05) and deep.layers > 1.3 * base.layers


@pytest.mark.parametrize("agent", ["q_learning", "ppo"])
def test_reinforcement_learning_finds_the_rewarded_block(agent):
    search, rewards = Search(make_space("stages"), agent), []
    for index in range(240):
        candidate = search.ask(index / 240)
        rewards.append(list(candidate.encoding.values()).count("inverted") / 3)
        search.tell(Result(candidate, rewards[-1]))
    assert sum(rewards[-40:]) / 40 > 0.4  # random sampling has a mean of 0.2
