"""Measures a worker's training speed, from which a timed job is sized."""

import time

import torch

from nasmith.export.time_model import measure_latencies_ms
from nasmith.layout import Layout
from nasmith.models.layout_network import LayoutNetwork
from nasmith.schemas.job import Hardware
from nasmith.tasks.defaults import FROM_SCRATCH
from nasmith.training.acceleration import accelerate_model

TIMING_SECONDS = 0.4
IMAGE_SIZE = (32, 32)
OVERHEAD_FACTOR = 0.65
"""The speed of real training, with augmentation, an optimizer and less regular layers, relative to this."""


def measure_training_speed(hardware: Hardware) -> float:
    """Return the `Cost.work` per second of forward and backward passes of a fixed network on `hardware`."""
    layout, width = Layout(IMAGE_SIZE), 64 if hardware.device == "cuda" else 16
    x = layout.normed_conv(0, width, 3)
    for stage in (1, 2):
        x = layout.cell(layout.cell(x, width << stage, 3, stride=2), width << stage, 3)
    layout.classify(x, 10)
    network = LayoutNetwork(layout.layers).to(hardware.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    images = torch.rand(FROM_SCRATCH.batch_size[hardware.device], *IMAGE_SIZE, 3, device=hardware.device)
    images = images.permute(0, 3, 1, 2)
    accelerate_model(network, lambda: images, torch.device(hardware.device), hardware.bf16)

    def run_step() -> None:
        with torch.autocast(hardware.device, torch.bfloat16, enabled=hardware.bf16):
            loss = network(images).sum()
        loss.backward()
        loss.item()  # waits for the GPU

    run_step()  # compiles kernels
    (milliseconds,) = measure_latencies_ms([run_step], TIMING_SECONDS, time.perf_counter)
    return layout.compute_cost().work * len(images) * 1000 / milliseconds * OVERHEAD_FACTOR
