"""The Network Structure Code space."""

from random import Random

import pytest

from nasmith.agents.moves import draw
from nasmith.errors import SpecError
from nasmith.schemas.data import Problem
from nasmith.search.profiling import profile_network
from nasmith.space import make_space

space = make_space("nsc")


def create_block(*layers):
    return [[i, *layer] for i, layer in enumerate([*layers, (7, 0, 0, 0)], 1)]


def compute_key(*layers):
    return space.key(space.parse(create_block(*layers)))


INPUT_LAYER = (4, 0, 0, 0)


def test_block_qnn_s_has_published_parameter_count():
    assert profile_network(space, space.parse("block-qnn-s")).params == 6_125_802


@pytest.mark.parametrize(
    ("name", "repeats", "depth", "density", "output_count"),
    [
        ("block-qnn-a", 4, 25, 19 / 15, 5),
        ("block-qnn-b", 4, 37, 17 / 12, 5),
        ("Block-QNN-S", 2, 19, 22 / 16, 6),
    ],
)
def test_named_block_has_published_structure(name, repeats, depth, density, output_count):
    space = make_space("nsc", {"repeats": repeats})
    encoding = space.parse(name)
    graph = space.graph(encoding)
    depths = []
    for layer in space.stack_blocks(graph).layers:
        depths.append(max((depths[i] for i in layer.inputs), default=0) + (layer.op == "conv"))
    assert depths[-1] == depth
    assert space.density(encoding) == pytest.approx(density)
    assert len(graph.nodes[graph.outputs[0]].inputs) == output_count


def test_large_input_selects_imagenet_skeleton():
    space = make_space("nsc", {}, Problem(1000, (224, 224)))
    layers = space.stack_blocks(space.graph(space.parse("residual"))).layers
    assert (space.config.width, space.config.repeats) == (64, 3)
    assert layers[-3][2:5] == (512, 7, 7)


def test_key_ignores_identities_and_1x1_pools():
    assert compute_key((1, 3, 0, 0)) == compute_key(INPUT_LAYER, (2, 1, 1, 0), (1, 3, 2, 0), (3, 1, 3, 0))


def test_key_ignores_operand_order():
    assert compute_key(INPUT_LAYER, (1, 3, 1, 0), (5, 0, 1, 2)) == compute_key(
        INPUT_LAYER, (1, 3, 1, 0), (5, 0, 2, 1)
    )


def test_key_treats_unused_layers_as_concatenated():
    assert compute_key(INPUT_LAYER, (1, 3, 1, 0), (1, 5, 1, 0), (6, 0, 2, 3)) == compute_key(
        INPUT_LAYER, (1, 5, 1, 0), (1, 3, 1, 0)
    )


def test_key_distinguishes_equal_convolutions_from_shared_one():
    two_convs_key = compute_key(INPUT_LAYER, (1, 3, 1, 0), (1, 3, 1, 0), (5, 0, 2, 3))
    assert two_convs_key != compute_key(INPUT_LAYER, (1, 3, 1, 0), (4, 0, 2, 0), (5, 0, 2, 3))


def test_key_ignores_layer_numbering():
    rng, reordered_count = Random(0), 0
    for _ in range(500):
        encoding = draw(space, rng)
        new_indices, layers, remaining = {0: 0}, [], encoding[:-1]
        while remaining:
            layer = rng.choice([layer for layer in remaining if set(layer[3:]) <= new_indices.keys()])
            remaining.remove(layer)
            new_indices[layer[0]] = len(layers) + 1
            layers.append((*layer[1:3], new_indices[layer[3]], new_indices[layer[4]]))
        reordered_count += create_block(*layers) != encoding
        assert compute_key(*layers) == space.key(encoding)
    assert reordered_count > 100


def test_repeated_concat_has_bounded_parameter_count():
    space = make_space("nsc", {"repeats": 4})
    fan_out = create_block(INPUT_LAYER, *[(4, 0, 1, 0)] * 20, (1, 3, 1, 0))
    doubling = create_block(INPUT_LAYER, (1, 1, 1, 0), *[(6, 0, i, i + 1) for i in range(1, 21)])
    for encoding in (fan_out, doubling):
        assert space.cost(space.parse(encoding)).params < 100e6


def test_samples_cover_all_layer_types_and_maximum_length():
    rng = Random(0)
    blocks = [draw(space, rng) for _ in range(500)]
    assert {layer[1] for block in blocks for layer in block} == set(range(1, 8))
    assert max(map(len, blocks)) == 23


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("block-qnn-z", "block-qnn-a"),
        ({"a": 1}, "list"),
        ([[1, 1, 3, 0]], "layer 1"),
        ([[1, 1, 3, 0, 0]], "2.type is missing"),
        (create_block(), "1.type is 7"),
        (create_block((1, 7, 0, 0)), "1.kernel is 7"),
        (create_block(INPUT_LAYER, (1, 3, 2, 0)), "2.pred1 is 2"),
        (create_block(INPUT_LAYER, (1, 3, 0, 0)), "2.pred1 is 0"),
        (create_block(INPUT_LAYER, (4, 0, 1, 0), (5, 0, 1, 1)), "3.pred2 is 1"),
        (create_block((4, 3, 0, 0)), "unexpected 1.kernel"),
        (create_block(([1], 3, 0, 0)), "1.type"),
        ([*create_block(INPUT_LAYER), [3, 7, 0, 0, 0]], "unexpected 3.type"),
    ],
)
def test_parse_rejects_invalid_encoding(value, message):
    with pytest.raises(SpecError, match=message):
        space.parse(value)


def test_fill_selects_largest_width_within_budget():
    def create_space(**settings):
        return make_space("nsc", {"repeats": 1, **settings})

    fill_space = create_space(fill={"params": "300k", "widest": 48})
    proxy_space = create_space(**fill_space.proxy_settings())
    for name, width in (("residual", 28), ("block-qnn-s", 8)):
        encoding = fill_space.parse(name)
        half, expected, wider = (create_space(width=w).cost(encoding) for w in (width // 2, width, width + 4))
        assert (proxy_space.cost(encoding), fill_space.cost(encoding)) == (half, expected)
        assert expected.params <= 300_000 < wider.params
    fixed_width_space = create_space(**{**fill_space.config.model_dump(), "width": 64})
    assert fixed_width_space.cost(encoding) == create_space(width=64).cost(encoding)
