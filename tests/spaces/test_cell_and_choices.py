"""The cell and choices spaces, and the validation of space settings."""

import pytest

from nasmith.errors import SpecError
from nasmith.space import make_space

EDGES = ["op_01", "op_02", "op_12", "op_03", "op_13", "op_23"]


def test_largest_cell_has_nas_bench_201_parameter_count():
    assert make_space("cell").cost(dict.fromkeys(EDGES, "nor_conv_3x3")).params == 1_531_546


def test_cell_key_ignores_dead_edges():
    space, cell = make_space("cell"), {**dict.fromkeys(EDGES, "none"), "op_03": "nor_conv_3x3"}
    assert space.key({**cell, "op_01": "nor_conv_1x1"}) == space.key(cell)
    assert space.key({**cell, "op_13": "nor_conv_1x1"}) == space.key(cell)
    assert space.key({**cell, "op_01": "skip_connect", "op_13": "skip_connect"}) != space.key(cell)


def test_choices_parse_restores_option_types_and_key_order():
    space = make_space("choices", {"decisions": {"depth": [2, 3], "op": ["a", None], "bn": [True, False]}})
    encoding = space.parse({"bn": True, "op": None, "depth": 3.0})
    assert repr(encoding) == "{'depth': 3, 'op': None, 'bn': True}"


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("choices", {}, "space.decisions"),
        ("choices", {"decisions": {"a": []}}, "space.decisions.a"),
        ("choices", {"decisions": {"a": [1, 1]}}, "duplicate option"),
        ("cell", {"ops": ["conv"]}, "unknown operation 'conv'"),
        ("nsc", {"widht": 3}, "space.widht: unknown key"),
        ("os:system", {}, "installed: backbone"),
    ],
)
def test_invalid_settings_are_rejected(name, settings, message):
    with pytest.raises(SpecError, match=message):
        make_space(name, settings)
