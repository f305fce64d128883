"""The BiFPN space and compound scaling, against EfficientDet's published figures."""

import pytest
import torch
from torch.nn import functional

from nasmith.jobs.validation import validate_job_spec
from nasmith.models.necks.graph_neck import WeightedFusion
from nasmith.schemas.data import Problem
from nasmith.schemas.job_spec import JobSpec
from nasmith.search.profiling import profile_network
from nasmith.space import get_architecture_settings, make_space

PARAMETER_COUNTS = {
    "d0": 3_880_067,
    "d1": 6_625_898,
    "d2": 8_097_039,
    "d3": 12_032_296,
    "d4": 20_723_675,
    "d5": 33_653_315,
    "d6": 51_871_782,
    "d7": 51_871_782,
    "d7x": 77_147_166,
}


def create_published_detector(name, **settings):
    settings = get_architecture_settings("bifpn", name, settings)
    space = make_space("bifpn", settings, Problem(90, (settings["size"],) * 2, "detection"))
    return space, space.parse(name)


@pytest.mark.parametrize(("name", "expected_count"), PARAMETER_COUNTS.items())
def test_named_detector_has_published_parameter_count(name, expected_count):
    space, encoding = create_published_detector(f"efficientdet-{name}")
    assert space.cost(encoding).params == pytest.approx(expected_count, rel=0.001)


def test_d0_has_published_cost_without_biases_before_batch_norms():
    space, encoding = create_published_detector("efficientdet-d0")
    cost = profile_network(space, encoding)
    assert (cost.params, len(space.build(encoding).decoder.anchors)) == (3_877_763, 49_104)
    assert cost.macs == pytest.approx(2.5e9, rel=0.05)


def test_stack_has_published_edges():
    space, encoding = create_published_detector("efficientdet-d0")
    stack = space.build(encoding).top.neck.stacks[1]
    for name in stack.cells:
        stack.cells[name] = torch.nn.Tanh()
    values = [torch.randn(1, 64, size, size) for size in (25, 13, 7, 4, 2)]
    outputs, sizes = stack(values), {level: x.shape[2:] for level, x in enumerate(values, 3)}
    edges = [(3, 4), (2, 5), (1, 6), (0, 7), (1, 7, 8), (2, 6, 9), (3, 5, 10), (4, 11)]
    for level, inputs in zip((6, 5, 4, 3, 4, 5, 6, 7), edges, strict=True):
        terms = [
            functional.max_pool2d(x, 3, 2, 1)
            if x.shape[2:] > sizes[level]
            else functional.interpolate(x, sizes[level])
            for x in map(values.__getitem__, inputs)
        ]
        values.append((sum(terms) / (len(terms) + 1e-4)).tanh())
    torch.testing.assert_close(outputs, values[8:])


@pytest.mark.parametrize(("mode", "expected"), [("fast", 1), ("softmax", 1.1798), ("unbounded", -7)])
def test_weighted_fusion_normalizes_by_mode(mode, expected):
    fusion = WeightedFusion(2, mode)
    fusion.weights.data = torch.tensor([3.0, -1.0])
    assert fusion([torch.tensor(1.0), torch.tensor(10.0)]).item() == pytest.approx(expected, abs=0.02)


def test_phi_applies_compound_scaling_to_any_neck_space():
    space, encoding = create_published_detector("efficientdet-d0", phi=3)
    scaled = space.get_model_spec(encoding)
    assert scaled.backbone.name.startswith("efficientnet_b3")
    assert (scaled.width, scaled.stack_count, scaled.head_depth) == (160, 6, 4)
    spec = validate_job_spec(JobSpec.parse({"data": "x", "train": "efficientdet-d0", "space": {"phi": 3}}))
    assert spec.data.size * spec.data.size_factor == 896
    space = make_space("nas_fpn", {"width": 48, "stacks": 2, "head_depth": 2, "phi": 1.5})
    scaled = space.get_model_spec(space.parse("nas-fpn"))
    assert scaled.backbone.name == "resnet18.a1_in1k"
    assert (scaled.width, scaled.stack_count, scaled.head_depth) == (72, 4, 2)


def test_phi_increases_decoded_image_size(detection_job):
    assert detection_job(space={"phi": 4}).dataset.summary.size == (128, 192)


def test_each_resolution_trains_on_separate_cached_features(detection_job):
    job = detection_job(space={"name": "bifpn"}, proxy={"epochs": 30})
    factory, losses = job.create_trainer_factory(), set()
    for resolution in (1, 0.5):
        metrics = factory.fit_level(job.space.parse({"resolution": resolution, "fusion": "fast"}), 0).metrics
        assert metrics["ap50"] > 0.1
        losses.add(metrics["loss"])
    assert len(losses) == 2
