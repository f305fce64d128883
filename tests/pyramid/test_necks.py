"""The NAS-FPN space and the graph neck."""

from random import Random

import pytest
import torch
from torch.nn import functional

from nasmith.agents.moves import draw
from nasmith.errors import SpecError
from nasmith.jobs.validation import validate_job_spec
from nasmith.models.necks.graph_neck import GraphNeck
from nasmith.schemas.data import Problem
from nasmith.schemas.job_spec import JobSpec
from nasmith.search.profiling import profile_network
from nasmith.space import get_architecture_settings, make_space

TINY_SETTINGS = {"backbone": "test_resnet", "pretrained": False, "width": 8, "stacks": 2, "head_depth": 1}


def create_tiny_space(size=(333, 500), task="detection", **settings):
    return make_space("nas_fpn", TINY_SETTINGS | settings, Problem(3, size, task))


def test_named_network_has_published_cost():
    space = make_space("nas_fpn", get_architecture_settings("nas_fpn", "R50-7@256", {}))
    cost = profile_network(space, space.parse("r50-7@256"))
    assert cost.params == 60_063_383 == pytest.approx(60.3e6, rel=0.01)
    assert cost.macs == pytest.approx(140.6e9, rel=0.01)
    assert len(space.build(space.parse("nas-fpn")).decoder.anchors) == 76_725


def test_architecture_name_selects_space_and_settings():
    spec = validate_job_spec(JobSpec.parse({"data": "x", "train": "r50-7@256", "space": {"stacks": 2}}))
    assert spec.space.name == "nas_fpn"
    assert (spec.space.settings["width"], spec.space.settings["stacks"]) == (256, 2)
    with pytest.raises(SpecError, match="in the handmade_neck space"):
        create_tiny_space().parse("fpn")


def test_removing_dead_nodes_preserves_output():
    space, rng = create_tiny_space(size=(70, 100), task="segmentation"), Random(2)
    for encoding in (draw(space, rng) for _ in range(10)):
        model_spec = space.get_model_spec(encoding)
        pruned = model_spec.build_neck().eval()
        unpruned = GraphNeck(**model_spec.get_neck_arguments() | {"dead_nodes": ()}).eval()
        assert unpruned.load_state_dict(pruned.state_dict(), strict=False).missing_keys
        features = space.build(encoding).backbone(torch.randn(1, 3, 70, 100))
        torch.testing.assert_close(
            *(list(neck.iterate_pyramids(features))[-1][0] for neck in (pruned, unpruned))
        )


@pytest.mark.parametrize("backbone", ["test_vit", "test_convnext", "test_mambaout"])
def test_backbone_adapts_other_model_families(backbone):
    space = create_tiny_space(size=(70, 100), backbone=backbone)
    network = space.build(space.parse("nas-fpn")).eval()
    assert network(torch.randn(1, 3, 70, 100))[0][1].shape == (1, len(network.decoder.anchors), 4)


def run_reference_stack(cells, pyramid):
    """Compute one stack as the paper defines it, without each cell's convolution and batch norm."""
    nodes, levels, unused, outputs = list(pyramid), [3, 4, 5, 6, 7], set(range(5)), {}

    def resample_node(index, level):
        if level > levels[index]:
            return functional.max_pool2d(nodes[index], 2 ** (level - levels[index]), ceil_mode=True)
        return functional.interpolate(nodes[index], pyramid[level - 3].shape[2:])

    for cell_index, (first, second, level, op) in enumerate(cells):
        coarse, fine = (resample_node(i, level) for i in sorted((first, second), key=lambda i: -levels[i]))
        x = coarse + (fine if op == "sum" else fine * coarse.amax((2, 3), keepdim=True).sigmoid())
        unused -= {first, second}
        for index in [i for i in unused if levels[i] == level and cell_index >= 2]:
            x = x + nodes[index]
            unused.remove(index)
        unused.add(len(nodes))
        nodes.append(x.relu())
        levels.append(level)
        outputs[level] = nodes[-1]
    return [outputs[level] for level in range(3, 8)]


def test_stack_matches_reference_implementation():
    space, rng = create_tiny_space(), Random(1)
    pyramid = [torch.randn(2, 8, -(-333 // 2**level), -(-500 // 2**level)) for level in range(3, 8)]
    for cells in [space.parse("nas-fpn"), *(draw(space, rng) for _ in range(60))]:
        stack = space.get_model_spec(cells).build_neck().stacks[0]
        for name in stack.cells:
            stack.cells[name] = torch.nn.ReLU()
        torch.testing.assert_close(stack(pyramid), run_reference_stack(cells, pyramid))


def test_key_depends_on_input_order_only_for_gating_at_equal_levels():
    space = create_tiny_space()
    published = space.parse("nas-fpn")
    assert space.key([[b, a, level, op] for a, b, level, op in published]) == space.key(published)
    original, swapped = ([published[0], [*pair, 4, "gp"], *published[2:]] for pair in ((1, 5), (5, 1)))
    assert len({space.key(original), space.key(swapped), space.key(published)}) == 3
