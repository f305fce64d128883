"""Times sample networks of a space to estimate latency during a search, and caches the result."""

import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from itertools import cycle, islice
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np

from nasmith.agents.moves import draw, select_starts
from nasmith.export import latency
from nasmith.export.latency_fit import fit_latency_model
from nasmith.schemas.cost import Cost, LatencyModel, Limits
from nasmith.search.profiling import get_or_profile_cost
from nasmith.space import Encoding, Space, compute_digest
from nasmith.training.device import detect_hardware
from nasmith.utils.heartbeat import Progress

CACHE_FORMAT = 2
"""Increase it when a change to the measurement or to a built-in space invalidates cached models."""
POOL_SIZE = 60
MIN_NETWORKS, NETWORKS_PER_FAMILY = 10, 4
MAX_SESSIONS = 12
"""How many networks are in memory and timed in alternation."""
SECONDS_PER_NETWORK = 0.1
MAX_WORK = 5e9
"""Larger networks take too long to time, and their latency is close to linear in their counts."""
TARGET_ERROR, REFINEMENT_CPU_SECONDS = 0.1, 8
"""More networks are timed while the error is above the target and calibration has used less CPU time."""
LARGE_ERROR = 0.2
MAX_ANCHOR_ERRORS = 2
"""An anchor that exceeds its estimate by more than this many median errors is attributed to load."""


class Sample(NamedTuple):
    space: Space[Any]
    encoding: Encoding
    cost: Cost


class TimedBatch(NamedTuple):
    costs: list[Cost]
    reference_ms: float | None
    """The reference network's latency during the batch. None on a GPU."""


def load_or_calibrate(
    spaces: Sequence[Space[Any]], device: str, cache_directory: Path, progress: Progress
) -> LatencyModel:
    """Return the model cached in `cache_directory` for `spaces` on this machine, calibrating on a miss."""
    path = cache_directory / f"{compute_cache_key(spaces, device)}.json"
    try:
        cached_model = LatencyModel.model_validate_json(path.read_bytes())
    except (OSError, ValueError):  # a missing or corrupt entry is replaced
        model = calibrate_latency_model(spaces, device, progress)
    else:
        model = _correct_for_load(cached_model)
    with tempfile.NamedTemporaryFile("w", dir=cache_directory, delete=False) as file:
        file.write(model.model_dump_json())
    Path(file.name).replace(path)
    return model


def _correct_for_load(model: LatencyModel) -> LatencyModel:
    """Return `model`, scaled down if the reference network shows that it was calibrated under load."""
    if not model.reference_ms:
        return model
    reference_ms = latency.measure_reference()
    if reference_ms * latency.REFERENCE_TOLERANCE >= model.reference_ms:
        return model
    return model.scale_estimates(reference_ms / model.reference_ms).model_copy(
        update={"reference_ms": reference_ms}
    )


def anchor_estimates(model: LatencyModel, space: Space[Any], limits: Limits) -> LatencyModel:
    """Return `model`, scaled to be exact for the first start of `space`, if `limits` select its size.

    That network is near the limit and is a likely winner, so an error there costs the most.
    """
    starts = select_starts(space, limits, lambda encoding: model.estimate_latency(space.cost(encoding)))
    if not starts or len(space.list_start_families()[0]) == 1:
        return model
    estimate_ms = model.estimate_latency(space.cost(starts[0])).latency_ms
    if not estimate_ms:
        return model
    # With the estimate as its limit, a slower result is measured again, in case load caused it.
    latency_ms = latency.measure_latency(space, starts[0], limits.device, estimate_ms, model)
    return model.scale_estimates(min(latency_ms / estimate_ms, 1 + MAX_ANCHOR_ERRORS * model.error))


def compute_cache_key(spaces: Sequence[Space[Any]], device: str) -> str:
    """Return a digest of the machine, the library versions and the settings that define `spaces`."""
    problem = spaces[0].problem
    # The fit covers the head's counts. A classifier for under 256 classes is negligible; a dense head is not.
    class_count_bits = max(problem.classes.bit_length(), 0 if spaces[0].task.has_spatial_labels else 8)
    identity = {
        "format": CACHE_FORMAT,
        "machine": [
            detect_hardware(use_gpu=False).name,
            device,
            detect_hardware(use_gpu=device == "cuda").name,
        ],
        "versions": [version(name) for name in ("nasmith", "torch", "timm", "onnxruntime")],
        "space": f"{type(spaces[0]).__module__}.{type(spaces[0]).__qualname__}",
        "settings": [
            space.config.model_dump(mode="json", exclude={"pretrained", *space.file_settings})
            for space in spaces
        ],
        "problem": [problem.task, class_count_bits, problem.box_fit and len(problem.box_fit.anchor_ratios)],
        "input_size": spaces[0].get_input_spec(draw(spaces[0], Random(0))).size,
    }
    return compute_digest(json.dumps(identity, sort_keys=True))


def calibrate_latency_model(spaces: Sequence[Space[Any]], device: str, progress: Progress) -> LatencyModel:
    """Fit a model to networks from the whole range of `spaces`, so that it holds for any latency limit."""
    deadline = time.process_time() + REFINEMENT_CPU_SECONDS
    families, batches = _draw_families(spaces), list[TimedBatch]()
    count_per_family = max(NETWORKS_PER_FAMILY, MIN_NETWORKS // len(families))
    while True:
        samples = [sample for family in families for sample in _pop_evenly_spaced(family, count_per_family)]
        for start in range(0, len(samples), MAX_SESSIONS):
            report_progress = partial(progress, start / len(samples))
            batches.append(_time_batch(samples[start : start + MAX_SESSIONS], device, report_progress))
        model = _fit_batches(batches)
        if model.error <= TARGET_ERROR or time.process_time() > deadline or not any(families):
            return model


def _time_batch(samples: Sequence[Sample], device: str, report_progress: Callable[[], None]) -> TimedBatch:
    inferences = []
    for space, encoding, _ in samples:
        report_progress()
        inferences.append(latency.create_inference(space, encoding, device))
    reference = [latency.create_reference_inference()] if device == "cpu" else []
    latencies = latency.measure_inferences([*inferences, *reference], device, SECONDS_PER_NETWORK)
    reference_ms = latencies.pop() if reference else None
    costs = [sample.cost._replace(latency_ms=ms) for sample, ms in zip(samples, latencies, strict=True)]
    return TimedBatch(costs, reference_ms)


def _fit_batches(batches: Sequence[TimedBatch]) -> LatencyModel:
    """Fit a model to `batches`, each scaled by the reference network to the load of the least loaded one."""
    lowest_ms = min(batch.reference_ms or 1 for batch in batches)
    costs = [
        cost._replace(latency_ms=(cost.latency_ms or 0) * lowest_ms / (batch.reference_ms or 1))
        for batch in batches
        for cost in batch.costs
    ]
    return fit_latency_model(costs).model_copy(update={"reference_ms": batches[0].reference_ms and lowest_ms})


def describe_calibration(model: LatencyModel) -> str:
    """Return the job's note on the accuracy of `model`."""
    note = f"Latency estimates have a median error of {model.error:.0%} in leave-one-out cross-validation."
    if model.error > LARGE_ERROR:
        note += " That is large: the search may skip networks that are within the limit."
    return f"{note} The result's latencies are measured."


def _draw_families(spaces: Sequence[Space[Any]]) -> list[list[Sample]]:
    """Return distinct networks grouped by `Cost.family`, each group in ascending order of work."""
    rng, families = Random(0), defaultdict[str, list[Sample]](list)
    draws = ((space, draw(space, rng)) for space in islice(cycle(spaces), POOL_SIZE))
    distinct = {(repr(space.config), space.key(encoding)): (space, encoding) for space, encoding in draws}
    samples = [Sample(*network, get_or_profile_cost(*network)) for network in distinct.values()]
    # Agents never propose trivial networks, whose latency would distort the fit.
    for sample in sorted([s for s in samples if not s.cost.trivial] or samples, key=lambda s: s.cost.work):
        family = families[sample.cost.family]
        if len(family) < NETWORKS_PER_FAMILY or sample.cost.work <= max(MAX_WORK, 3 * family[0].cost.work):
            family.append(sample)
    return list(families.values())


def _pop_evenly_spaced(samples: list[Sample], count: int) -> list[Sample]:
    """Remove from `samples` and return up to `count` evenly spaced ones, including the first and the last."""
    indices = np.linspace(0, len(samples) - 1, min(count, len(samples))).round().astype(int)
    return [samples.pop(index) for index in indices[::-1]]
