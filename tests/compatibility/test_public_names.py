"""Every name that the released docs, REST API or command line showed still exists."""

import json
import pkgutil
from pathlib import Path

import pytest

from nasmith.cli import app
from nasmith_master.app import create_app
from tests.compatibility.surface import describe_commands, describe_routes

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())
DOCUMENTED_NAMES = {
    "nasmith.config": "Config",
    "nasmith.space": "Space make_space Decision Chooser Space.config_type Space.sample Space.choices "
    "Space.build Space.cost Space.graph Space.key Space.source Space.baselines Space.starts Space.scales "
    "Space.proxy_settings",
    "nasmith.layout": "LayoutSpace LayoutSpace.layout Layout Layout.normed_conv Layout.cell Layout.classify",
    "nasmith.pyramid.space": "NeckSpace",
    "nasmith.agents": "Agent Context Proposal Request Result Candidate Agent.propose Agent.observe",
    "nasmith.agents.moves": "draw mutate trace",
    "nasmith.tune": "AgentSearcher proxy_trainable",
    "nasmith.quiet_ray": "quiet_ray",
    "nasmith.data.prepare": "prepare",
    "nasmith": "connect NasmithError JobSpec Client Client.submit Client.wait Client.watch Client.export "
    "Client.leases Client.tell",
}


@pytest.mark.parametrize("module", DOCUMENTED_NAMES)
def test_documented_names_are_defined_in_their_documented_module(module):
    for name in DOCUMENTED_NAMES[module].split():
        value = pkgutil.resolve_name(f"{module}:{name}")
        if module != "nasmith" and name != "Chooser" and "." not in name:  # `Chooser` is a type alias
            assert value.__module__ == module, name


@pytest.mark.parametrize("kind", ["routes", "commands"])
def test_released_routes_and_options_still_exist(kind):
    current = (
        describe_routes(create_app(None, "token", 1).openapi())
        if kind == "routes"
        else describe_commands(app)
    )
    assert RELEASED[kind].keys() - current.keys() == set()
    missing = {key: set(names.split()) - set(current[key].split()) for key, names in RELEASED[kind].items()}
    assert {key: names for key, names in missing.items() if names} == {}
