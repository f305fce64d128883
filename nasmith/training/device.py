"""Detects the training device and manages its memory."""

import ctypes
import platform

import psutil
import torch

from nasmith.errors import TrainingError
from nasmith.schemas.cost import Cost
from nasmith.schemas.job import Hardware

MAX_PARAMS = 500_000_000
"""An ONNX file is limited to 2 GB."""


def detect_hardware(use_gpu: bool = True) -> Hardware:
    """Return this process's GPU if it has one and `use_gpu` is true, and otherwise its CPU."""
    if use_gpu and torch.cuda.is_available():
        bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return Hardware(device="cuda", name=torch.cuda.get_device_name(), bf16=bf16)
    cpu = torch.cpu.get_capabilities()
    # Emulated bfloat16 is slower than float32, and torch's ARM kernels speed up only the forward pass.
    bf16 = bool(cpu.get("avx512_bf16") or cpu.get("amx_bf16"))
    return Hardware(device="cpu", name=str(cpu.get("cpu_name") or platform.machine()), bf16=bf16)


def retain_freed_memory() -> None:
    """Stop glibc from returning freed activations to the kernel, which causes page faults in every step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 2**30)


def check_memory(cost: Cost, batch_size: int, hardware: Hardware) -> None:
    """Raise `TrainingError` if training cannot fit in memory, before the OOM killer ends another process."""
    if (cost.params or 0) > MAX_PARAMS:
        raise TrainingError(f"the network has {cost.params:,} parameters, over the limit of {MAX_PARAMS:,}")
    if hardware.device == "cpu":  # the CUDA allocator raises its own error
        # A parameter, its gradient and its optimizer state take 16 bytes, and a saved activation takes 2.
        required = 16 * (cost.params or 0) + 2 * cost.activations * batch_size
        if required > (total := psutil.virtual_memory().total):
            raise TrainingError(
                f"out of memory: training needs at least {required / 1e9:.0f} GB and the node has "
                f"{total / 1e9:.0f} GB; reduce batch_size={batch_size}, the width or the input size"
            )
