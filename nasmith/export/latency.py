"""Measures the latency of networks at batch size 1 in float32."""

import logging
import math
import time
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import nn

from nasmith.errors import format_exception
from nasmith.export import time_model
from nasmith.export.onnx_file import export_to_onnx
from nasmith.export.time_model import Inference
from nasmith.export.traced_onnx import matches_export_latency, trace_to_onnx
from nasmith.models.normalization import NormalizedModel
from nasmith.schemas.cost import LatencyModel
from nasmith.space import Encoding, Space

log = logging.getLogger(__name__)

TIMING_SECONDS, REFERENCE_SECONDS = 1.0, 0.1
MAX_ATTEMPTS = 3
MAX_LOAD_FACTOR = 1.6
"""Load that shares a physical core or its caches can inflate even CPU time by up to this factor."""
REFERENCE_TOLERANCE = 1.1
"""A reference latency above this multiple of its lowest known value indicates such load."""


def measure_latency(
    space: Space[Any],
    encoding: Encoding,
    device: str,
    limit_ms: float | None = None,
    model: LatencyModel | None = None,
) -> float:
    """Return the untrained network's latency in milliseconds on `device`. See `measure_with_retries`."""
    inference = create_inference(space, encoding, device, exact=True)
    return measure_with_retries(inference, device, limit_ms, model)


def measure_onnx_latency(onnx_model: bytes, limit_ms: float | None, model: LatencyModel | None) -> float:
    """Return the latency in milliseconds of `onnx_model` on one CPU thread. See `measure_with_retries`."""
    return measure_with_retries(time_model.create_inference(onnx_model), "cpu", limit_ms, model)


def measure_with_retries(
    inference: Inference, device: str, limit_ms: float | None, model: LatencyModel | None
) -> float:
    """Return the lowest latency in milliseconds from up to `MAX_ATTEMPTS` measurements.

    It measures again if load could explain a result over `limit_ms`, or if the reference network is slower
    than `model.reference_ms`.
    """
    latency_ms, reference_ms = math.inf, model and model.reference_ms
    for _ in range(MAX_ATTEMPTS):
        latency_ms = min(latency_ms, *measure_inferences([inference], device, TIMING_SECONDS))
        if limit_ms and latency_ms > limit_ms:
            if latency_ms > MAX_LOAD_FACTOR * limit_ms:
                break
        elif not reference_ms or measure_reference() <= REFERENCE_TOLERANCE * reference_ms:
            break
    return latency_ms


def measure_reference() -> float:
    """Return the current latency in milliseconds of the reference network."""
    return measure_inferences([create_reference_inference()], "cpu", REFERENCE_SECONDS)[0]


@cache
def create_reference_inference() -> Inference:
    """Return the inference of a fixed small network, whose latency tracks the load on the CPU."""
    stem = nn.Conv2d(3, 32, 3)
    block = nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 128, 1), nn.Conv2d(128, 32, 3)
    return time_model.create_inference(trace_to_onnx(nn.Sequential(stem, *block), (32, 32)))


def measure_inferences(inferences: Sequence[Inference], device: str, seconds: float) -> list[float]:
    """Return the latency in milliseconds of each of `inferences`, which runs for `seconds` on `device`."""
    clock = time_model.select_cpu_clock() if device == "cpu" else time.perf_counter
    return time_model.measure_latencies_ms(inferences, seconds, clock)


def create_inference(space: Space[Any], encoding: Encoding, device: str, *, exact: bool = False) -> Inference:
    """Return a function that runs the untrained network: in ONNX Runtime on a CPU, or in torch on a GPU.

    With `exact`, the slow exporter is used wherever a traced graph would run faster than the export.
    """
    network, size = space.build(encoding).eval(), space.get_input_spec(encoding).size
    if device != "cpu":
        return create_torch_inference(network, size, device)
    model = NormalizedModel(space.wrap_for_onnx(network, encoding), (0.5, 0.4, 0.3), (0.2, 0.3, 0.4))
    try:
        traced = trace_to_onnx(model, size)
    except torch.onnx.OnnxExporterError as error:  # the tracing exporter supports fewer operators
        log.info("timing a full ONNX export, because tracing failed: %s", format_exception(error))
    else:
        if not exact or matches_export_latency(traced):
            return time_model.create_inference(traced)
    return time_model.create_inference(export_to_onnx(model, size, space.task.output_names))


def create_torch_inference(network: nn.Module, size: tuple[int, int], device: str) -> Inference:
    """Return a function that runs `network` on `device` as the export's model.py does, and synchronizes."""
    network, image = network.to(device), torch.rand(1, 3, *size, device=device)
    predict: Any = getattr(network, "predict", network)

    @torch.no_grad()
    def infer() -> None:
        predict(image)
        torch.get_device_module(device).synchronize()

    return infer
