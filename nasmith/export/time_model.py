"""Times model.onnx on this machine, by the same method as nasmith. Needs only onnxruntime.

python time_model.py [--threads N] [--provider CUDAExecutionProvider]
"""

import argparse
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # otherwise ONNX Runtime reports to Microsoft

import numpy as np
import onnxruntime

CPU_PROVIDER = "CPUExecutionProvider"
ROUND_COUNT, SECONDS = 5, 3
QUANTILE = 0.02
"""Other load, through shared caches and cores, only adds time, so the fastest runs are least distorted."""

Clock = Callable[[], float]
Inference = Callable[[], object]


def select_cpu_clock() -> Clock:
    """Return the thread's CPU clock, or the wall clock where that is too coarse, as on Windows."""
    start = time.thread_time()
    while (resolution := time.thread_time() - start) == 0:
        pass
    return time.thread_time if resolution < 5e-4 else time.perf_counter


def measure_latencies_ms(inferences: Sequence[Inference], seconds: float, clock: Clock) -> list[float]:
    """Run each of `inferences` for `seconds` on `clock`, and return its `QUANTILE` duration.

    The inferences alternate over `ROUND_COUNT` rounds, so that a burst of load affects few runs of each.
    """
    durations: list[list[float]] = [[] for _ in inferences]
    for _ in range(ROUND_COUNT):
        for infer, samples in zip(inferences, durations, strict=True):
            deadline = clock() + seconds / ROUND_COUNT
            while (start := clock()) < deadline:
                infer()
                samples.append(clock() - start)
    return [1000 * float(np.quantile(samples, QUANTILE)) for samples in durations]


def create_session(model: bytes, thread_count: int = 1, provider: str = CPU_PROVIDER) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count, 3
    return onnxruntime.InferenceSession(model, options, [provider])


def create_inference(model: bytes, thread_count: int = 1, provider: str = CPU_PROVIDER) -> Inference:
    """Return a function that runs the ONNX `model` on one random image."""
    session = create_session(model, thread_count, provider)
    shape = (1, *session.get_inputs()[0].shape[1:])
    inputs = {"images": np.random.default_rng(0).random(shape, np.float32)}
    return lambda: session.run(None, inputs)


def measure_latency_ms(model: bytes, thread_count: int = 1, provider: str = CPU_PROVIDER) -> float:
    """Return the latency for one image: in CPU time on one CPU thread, and otherwise in wall time."""
    clock = select_cpu_clock() if (thread_count, provider) == (1, CPU_PROVIDER) else time.perf_counter
    return measure_latencies_ms([create_inference(model, thread_count, provider)], SECONDS, clock)[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time model.onnx on one image.")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--provider", default=CPU_PROVIDER, choices=onnxruntime.get_available_providers())
    args = parser.parse_args()
    model_path = Path(__file__).with_name("model.onnx")
    latency = measure_latency_ms(model_path.read_bytes(), args.threads, args.provider)
    print(f"{latency:.3f} ms an image ({QUANTILE:.0%} quantile; {args.provider}, threads: {args.threads})")
