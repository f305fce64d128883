"""The contract of every installed space, for each task that it supports."""

import json
from random import Random
from typing import Any, NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_leaves

from nasmith import plugins
from nasmith.agents.moves import draw
from nasmith.errors import SpecError
from nasmith.schemas.data import Problem
from nasmith.search.profiling import profile_network
from nasmith.space import make_space

NUM_CLASSES, BATCH_SIZE = 7, 2


class Variant(NamedTuple):
    """Tiny settings of a space. `encodings` replace random samples if no setting bounds a sample's size."""

    settings: dict[str, Any]
    size: tuple[int, int] = (45, 70)
    sample_count: int = 2
    encodings: tuple[Any, ...] = ()


NECK = {"backbone": "test_resnet", "pretrained": False, "width": 8, "stacks": 2, "head_depth": 1}
HANDMADE = {"family": "resnet", "width": 4, "repeats": 2}, {"family": "mobilenet_v2", "width": 4}
CELL_OPS = ["none", "nor_conv_5x5", "max_pool_3x3"]
VARIANTS = {
    "nsc": [
        Variant({"width": 4, "repeats": 1}, (16, 16), 8),
        Variant({"width": 2, "repeats": 4}, (9, 13), 4),
        Variant({"width": 2, "repeats": 1, "skeleton": "imagenet"}, (33, 50), 4),
    ],
    "stages": [Variant({"width": 4}, (9, 13), 5), Variant({"width": 2}, (96, 100), 1)],
    "cell": [
        Variant({"width": 4, "repeats": 2}, (15, 18), 6),
        Variant({"width": 4, "repeats": 1, "nodes": 5, "ops": CELL_OPS}, (8, 8), 6),
    ],
    "choices": [Variant({"decisions": {"depth": [1, 2], "op": ["a", None], "bias": [True, False]}})],
    "handmade": [Variant({}, size, encodings=HANDMADE) for size in ((20, 17), (96, 100))],
    "backbone": [
        Variant({"models": ["test_efficientnet"], "sizes": [45], "pretrained": False}, sample_count=4)
    ],
    "nas_fpn": [
        Variant(NECK, (77, 100)),
        Variant(NECK | {"lite": True, "anytime": True, "dropblock": 0.1, "anchor_ratios": [1]}, (77, 100)),
    ],
    "handmade_neck": [Variant(NECK | {"width": 48, "head_depth": 0}, encodings=("fpn", "panet"))],
    "bifpn": [Variant(NECK | {"levels": 6}, (77, 100), 3)],
    "ifpn": [Variant(NECK | {"stacks": 1, "steps": [2, 5]}, (77, 100), 3)],
    "fbnetv5": [Variant({"paper": True, "stages": 2, "backbone_layers": 1, "width": 8, "head_depth": 1})],
}
"""A space that is not listed, such as a plug-in, is tested with its default settings."""


class Case(NamedTuple):
    name: str
    task: str
    variant: Variant

    def create_space(self, **overrides):
        problem = Problem(NUM_CLASSES, self.variant.size, self.task)
        return make_space(self.name, self.variant.settings | overrides, problem)


def list_cases():
    for name in plugins.list_installed("space"):
        space_class = plugins.load_class("space", name)
        for task in (space_class.default_problem.task, *space_class.other_tasks):
            for index, variant in enumerate(VARIANTS.get(name, [Variant({})])):
                yield pytest.param(Case(name, task, variant), id=f"{name}-{task}-{index}")


@pytest.fixture(params=list(list_cases()))
def case(request):
    torch.manual_seed(0)
    return request.param


def sample_encodings(space, count):
    rng = Random(0)
    return [draw(space, rng) for _ in range(count)]


def list_buildable_encodings(space, variant):
    """Return the encodings of `variant` to build. A space for external trainers must refuse to build any."""
    encodings = list(map(space.parse, variant.encodings)) or sample_encodings(space, variant.sample_count)
    if space.is_trainable:
        return encodings
    with pytest.raises(SpecError, match="trainer: external"):
        space.build(encodings[0])
    return []


def create_images(space, encoding):
    return torch.randn(BATCH_SIZE, 3, *space.get_input_spec(encoding).size)


def assert_training_output_shape(space, network, outputs, input_size):
    if isinstance(outputs, torch.Tensor):
        assert outputs.shape == (BATCH_SIZE, NUM_CLASSES)
        return
    assert len(outputs) == (space.config.stacks if space.config.anytime else 1)
    if space.problem.task == "detection":
        position_count = len(network.decoder.anchors)
    else:
        stride = 4 if space.problem.task == "segmentation" else 32
        position_count = -(-input_size[0] // stride) * -(-input_size[1] // stride)
    assert outputs[-1][0].shape == (BATCH_SIZE, position_count, NUM_CLASSES)


def test_encoding_round_trips_through_json_and_parse(case):
    space = case.create_space()
    for encoding in [*sample_encodings(space, 100), *space.starts()]:
        assert space.parse(json.loads(json.dumps(encoding))) == encoding


def test_scales_and_proxy_settings_are_valid_settings(case):
    space = case.create_space()
    (encoding,) = sample_encodings(space, 1)
    for overrides in (space.proxy_settings(), *space.scales()):
        assert case.create_space(**overrides).parse(encoding) == encoding


def test_cost_equals_profiled_cost(case):
    space = case.create_space()
    for encoding in list_buildable_encodings(space, case.variant):
        assert space.cost(encoding)._replace(trivial=False) == profile_network(space, encoding)


def test_network_has_task_output_shape_and_finite_gradients(case):
    space = case.create_space()
    for encoding in list_buildable_encodings(space, case.variant):
        network, images = space.build(encoding), create_images(space, encoding)
        with torch.autocast("cpu", torch.bfloat16):
            outputs = network(images)
        assert_training_output_shape(space, network, outputs, images.shape[2:])
        sum(output.square().mean() for output in tree_leaves(outputs)).backward()
        # The heads of a trivial neck do not depend on the whole backbone.
        trained = getattr(network, "top", network) if space.cost(encoding).trivial else network
        assert all(p.grad is not None and p.grad.isfinite().all() for p in trained.parameters())


def test_source_gives_same_outputs_and_gradients(case):
    space = case.create_space()
    for encoding in list_buildable_encodings(space, case.variant)[: max(1, case.variant.sample_count // 2)]:
        if (source := space.source(encoding)) is None:
            pytest.skip("the space exports no source")
        exec(source, scope := {"torch": torch, "nn": torch.nn})
        built, exported = space.build(encoding), scope["Network"]()
        exported.load_state_dict(built.state_dict())
        images = create_images(space, encoding).double().to(memory_format=torch.channels_last)
        results = []
        for network, predict in (built, getattr(built, "predict", built)), (exported, exported):
            network.double().to(memory_format=torch.channels_last)
            torch.manual_seed(0)  # for DropBlock
            outputs = tree_leaves(predict(images))
            sum(output.square().sum() for output in outputs).backward()
            results.append([*outputs, *(p.grad for p in network.parameters())])
        torch.testing.assert_close(*results, atol=1e-6, rtol=1e-6)


def test_equal_keys_imply_equal_networks(case):
    space, first_by_key, pairs = case.create_space(), {}, []
    has_frequent_duplicates = case.name in ("nsc", "cell")
    for encoding in sample_encodings(space, 500 if has_frequent_duplicates else 30):
        if (first := first_by_key.setdefault(space.key(encoding), encoding)) != encoding:
            pairs.append((first, encoding))
    assert pairs or not has_frequent_duplicates
    for pair in pairs[: case.variant.sample_count]:
        images, outputs = create_images(space, pair[0]), []
        for encoding in pair:
            torch.manual_seed(0)
            outputs.append(space.build(encoding)(images))
        torch.testing.assert_close(*outputs, atol=0, rtol=0)
