import subprocess
import sys
from pathlib import Path

import pytest

from nasmith import plugins
from nasmith.agents import Proposal, surrogate
from nasmith.agents.moves import draw
from nasmith.agents.random import RandomAgent
from nasmith.schemas.presets import BLOCKQNN_AGENT
from nasmith.testing import resolve_agent
from nasmith.testing.contract import CHECKS, SPACES, ContractCase, check_restored_agent_matches_original

AGENTS = {name: (name, {}) for name in plugins.list_installed("agent")}
VARIANTS = {
    "q_learning-paper": ("q_learning", BLOCKQNN_AGENT),
    "q_learning-predictions": ("q_learning", {"predictions": 2}),
    "ppo-predictions": ("ppo", {"predictions": 1}),
}
CASES = [*((name, space) for name in AGENTS for space in SPACES), *((name, "cell") for name in VARIANTS)]
SLOW_SPACES = ("nsc", "nas_fpn")


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
@pytest.mark.parametrize(("label", "space"), CASES)
def test_agent_passes_contract_check(label, space, check, monkeypatch):
    if space in SLOW_SPACES:
        # The contract does not depend on how many points an ask evaluates. The other spaces use the defaults.
        monkeypatch.setattr(surrogate, "DECISION_BUDGET", 0)
        monkeypatch.setattr(surrogate, "RANDOM_POINT_COUNT", 3)
        monkeypatch.setattr(surrogate, "LOCAL_SEARCH_STEPS", 2)
    name, settings = {**AGENTS, **VARIANTS}[label]
    check(ContractCase(resolve_agent(name), settings, space))


def test_contract_rejects_agent_with_hidden_state():
    class StatefulAgent(RandomAgent):
        def propose(self, request):
            self.rng = getattr(self, "rng", request.rng)
            yield Proposal(draw(self.space, self.rng))

    with pytest.raises(AssertionError, match="only on the results"):
        check_restored_agent_matches_original(ContractCase(StatefulAgent, {}, "cell"))


def test_example_plugin_passes_contract_from_command_line():
    plugin_directory = Path(__file__).parents[2] / "examples" / "plugin"
    command = [sys.executable, "-m", "nasmith.testing", "my_plugin:HillClimber"]
    assert "40 passed, 0 failed" in subprocess.check_output(command, cwd=plugin_directory, text=True)
