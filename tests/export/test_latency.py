from random import Random

import numpy as np
import onnxruntime
import pytest
import torch

from nasmith.agents.moves import draw
from nasmith.export import latency
from nasmith.export.latency_calibration import load_or_calibrate
from nasmith.export.latency_fit import fit_latency_model
from nasmith.export.time_model import ROUND_COUNT, measure_latencies_ms
from nasmith.export.traced_onnx import matches_export_latency, trace_to_onnx
from nasmith.schemas.cost import Cost, LatencyModel
from nasmith.schemas.data import Problem
from nasmith.space import make_space

NECK = {"backbone": "test_resnet", "pretrained": False, "width": 8, "stacks": 1, "head_depth": 0}


class SimulatedCpu:
    """Replaces the timer. An inference is its unloaded latency, which `load_factor` inflates."""

    def __init__(self, monkeypatch):
        self.load_factor, self.network_count = 1.0, 0
        monkeypatch.setattr(latency, "create_inference", self.create_inference)
        monkeypatch.setattr(latency, "create_reference_inference", lambda: 0.3)
        monkeypatch.setattr(latency, "measure_inferences", self.measure_inferences)

    def create_inference(self, space, encoding, device):
        self.network_count += 1
        return compute_true_latency(space.cost(encoding))

    def measure_inferences(self, inferences, device, seconds):
        return [self.load_factor * latency_ms for latency_ms in inferences]


def compute_true_latency(cost):
    return 0.05 + 2e-8 * cost.macs + 3e-7 * cost.activations


def assert_estimates_are_accurate(model, space):
    for cost in (space.cost(draw(space, Random(seed))) for seed in range(20)):
        assert model.estimate_latency(cost).latency_ms == pytest.approx(compute_true_latency(cost), rel=0.01)


@pytest.fixture
def calibrate(tmp_path):
    return lambda space: load_or_calibrate([space], "cpu", tmp_path, lambda fraction: None)


def test_calibration_recovers_a_device_from_a_few_timings(monkeypatch, calibrate):
    SimulatedCpu(monkeypatch)
    model = calibrate(space := make_space("nsc"))
    assert_estimates_are_accurate(model, space)
    assert model.error < 0.01


def test_cached_calibration_is_corrected_for_load(monkeypatch, calibrate):
    cpu, space = SimulatedCpu(monkeypatch), make_space("nsc")
    cpu.load_factor = 1.5
    calibrate(space)
    cpu.load_factor, cpu.network_count = 1.0, 0
    assert_estimates_are_accurate(calibrate(space), space)
    assert cpu.network_count == 0


@pytest.mark.parametrize(
    ("settings", "problem", "is_cached"),
    [
        ({}, Problem(classes=100), True),
        ({}, Problem(classes=5000), False),
        ({}, Problem(size=(64, 64)), False),
        ({"width": 8}, Problem(), False),
    ],
)
def test_cache_is_shared_only_between_equivalent_spaces(monkeypatch, calibrate, settings, problem, is_cached):
    cpu = SimulatedCpu(monkeypatch)
    calibrate(make_space("cell"))
    cpu.network_count = 0
    calibrate(make_space("cell", settings, problem))
    assert (cpu.network_count == 0) == is_cached


def test_corrupt_cache_entry_is_replaced(monkeypatch, calibrate, tmp_path):
    SimulatedCpu(monkeypatch)
    expected = calibrate(space := make_space("nsc"))
    (path,) = tmp_path.iterdir()
    path.write_bytes(b"{\xff")
    assert calibrate(space) == expected == LatencyModel.model_validate_json(path.read_bytes())


def test_fit_separates_families():
    rng, ms_per_mac = Random(0), {"dense": 1e-8, "depthwise": 5e-8}
    costs = [
        Cost(rng.randrange(10**6), macs, macs * rate, rng.randrange(10**6), 50, family=family)
        for family, rate in ms_per_mac.items()
        for macs in rng.sample(range(10**7, 10**9), 6)
    ]
    model = fit_latency_model(costs)
    assert model.error < 0.05
    assert [model.estimate_latency(cost).latency_ms for cost in costs] == pytest.approx(
        [cost.latency_ms for cost in costs], rel=0.05
    )


def test_stored_model_without_family_weights_loads():
    model = LatencyModel.model_validate_json('{"weights": [1, 2, 0, 0, 0], "error": 0.48}')
    assert model.estimate_latency(Cost(1, 3, family="resnet18")).latency_ms == 7


def test_measurement_ignores_load_during_most_rounds():
    clock = [0.0]

    def infer():
        clock[0] += 0.01 if clock[0] < ROUND_COUNT - 1 else 0.002

    assert measure_latencies_ms([infer], ROUND_COUNT, lambda: clock[0]) == pytest.approx([2])


@pytest.mark.parametrize(
    ("readings", "expected_ms"),
    [([2.0, 0.3], 2.0), ([9.0], 9.0), ([3.4, 2.8, 0.3], 2.8), ([2.9, 0.5, 2.0, 0.3], 2.0), ([3.4] * 3, 3.4)],
    ids=["unloaded", "far over", "narrowly over", "slow reference", "over in every attempt"],
)
def test_measurement_is_repeated_only_if_load_is_suspected(monkeypatch, readings, expected_ms):
    remaining = list(readings)
    monkeypatch.setattr(latency, "measure_inferences", lambda *_: [remaining.pop(0)])
    model = LatencyModel(weights=[0] * 5, error=0, reference_ms=0.3)
    assert latency.measure_with_retries(None, "cpu", 3, model) == expected_ms and not remaining


@pytest.mark.parametrize(
    ("name", "settings", "task"),
    [
        ("nas_fpn", {}, "detection"),
        ("ifpn", {"steps": [3], "levels": 4, "solvers": ["broyden"]}, "segmentation"),
    ],
)
def test_traced_graph_computes_network_outputs(name, settings, task):
    torch.manual_seed(0)
    space = make_space(name, NECK | settings, Problem(3, size := (48, 80), task))
    network = space.build(encoding := draw(space, Random(0))).eval()
    traced = trace_to_onnx(space.wrap_for_onnx(network, encoding), size)
    assert matches_export_latency(traced) == (name == "nas_fpn")
    session = onnxruntime.InferenceSession(traced)
    images = torch.rand(1, 3, *size)
    outputs = session.run(None, {"images": images.numpy()})
    with torch.no_grad():
        expected = network.predict(images)
    index = len(outputs) // 2  # a detector's scores, or a segmenter's logits
    np.testing.assert_allclose(outputs[index], expected[index] if index else expected, atol=1e-4)


def test_torch_inference_accepts_network_with_list_output():
    space, call_shapes = make_space("nas_fpn", NECK, Problem(3, (64, 64), "detection")), []
    network = space.build(draw(space, Random(0))).eval()
    network.decoder.register_forward_hook(
        lambda module, inputs, outputs: call_shapes.append(outputs[0].shape)
    )
    latency.create_torch_inference(network, (64, 64), "cuda" if torch.cuda.is_available() else "cpu")()
    assert [(shape[0], shape[2]) for shape in call_shapes] == [(1, 4)]
