"""Compares nasmith's training with a plain loop, on a GPU if there is one. It needs neither Ray nor data.

Each random network is trained by every variant in turn, so that changes in load affect all variants equally.
On a GPU, both loops then train them again in several processes, as the service's workers would.
"""

import argparse
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from random import Random
from typing import Any

import torch

from benchmarks import plain
from nasmith.agents.moves import draw
from nasmith.jobs.local_job import LocalJob
from nasmith.schemas.job_spec import JobSpec
from nasmith.schemas.resolved import ResolvedRecipe
from nasmith.settings import Settings
from nasmith.space import Encoding
from nasmith.training.trainer_factory import TrainerFactory

SPACE = {"name": "nsc", "width": 32, "repeats": 2}
PROXY = {"val_images": 1000, "optimizer": "adamw", "lr": 0.01}
CPU_PROXY = {"images": 2000, "epochs": 2}
"""On a GPU, trials have the default length."""


def measure_peak_macs(device: str, dtype: torch.dtype) -> float:
    """Return the multiply-adds per second of a large matrix product in `dtype` on `device`."""
    size, peak_macs = 1024 if device == "cpu" else 8192, 0.0
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    for _ in range(20):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        peak_macs = max(peak_macs, size**3 / (time.perf_counter() - start))
    return peak_macs


@cache
def get_trainer_factory(path: str | None) -> TrainerFactory:
    torch.set_num_threads(1)
    data = {"path": path} if path else {"name": "digits"}
    proxy = PROXY if torch.cuda.is_available() else PROXY | CPU_PROXY
    spec = JobSpec.parse({"data": data, "space": SPACE, "proxy": proxy, "budget": {"trials": 1}})
    return LocalJob(spec).create_trainer_factory()


def train_variant(path: str | None, variant: str, encoding: Encoding) -> float:
    factory = get_trainer_factory(path)
    space, recipe = factory.proxy_space, factory.job.spec.proxy
    if variant == "plain":
        return next(
            plain.train_and_validate(space.build(encoding), factory.dataset, recipe, factory.hardware.device)
        )[1]
    recipe = recipe.model_copy(update={"precision": variant})
    return factory.fit(space, encoding, recipe, 0).metrics["accuracy"]


def warm_up(path: str | None, variants: tuple[str, ...], barrier: Any = None) -> None:
    for variant in variants:
        train_variant(path, variant, [[1, 1, 1, 0, 0], [2, 2, 3, 1, 0], [3, 3, 3, 2, 0], [4, 7, 0, 0, 0]])
    if barrier:
        barrier.wait()


def measure_concurrent_seconds(
    path: str | None, encodings: list[Encoding], process_count: int
) -> dict[str, float]:
    context, variants, seconds = multiprocessing.get_context("spawn"), ("plain", "auto"), {}
    with ProcessPoolExecutor(
        process_count, context, warm_up, (path, variants, context.Barrier(process_count))
    ) as pool:
        list(pool.map(abs, range(process_count)))  # returns when every process has warmed up
        for variant in variants:
            start = time.perf_counter()
            list(pool.map(partial(train_variant, path, variant), encodings))
            seconds[f"{variant}, shared"] = time.perf_counter() - start
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="Default: generated digits.")
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, help="Default: as many as share a GPU, or none on a CPU.")
    args = parser.parse_args()
    factory, rng = get_trainer_factory(args.data), Random(args.seed)
    space, hardware = factory.proxy_space, factory.hardware
    recipe = ResolvedRecipe.from_recipe(factory.job.spec.proxy)
    encodings = [draw(space, rng) for _ in range(args.trials)]
    variants = ("plain", "auto", *["float32"] * hardware.bf16)  # nasmith's are named by precision
    warm_up(args.data, variants)
    seconds, accuracies = dict.fromkeys(variants, 0.0), dict.fromkeys(variants, 0.0)
    for encoding in encodings:
        for variant in variants:
            start = time.perf_counter()
            accuracies[variant] += train_variant(args.data, variant, encoding) / args.trials
            seconds[variant] += time.perf_counter() - start
    if process_count := args.processes or (hardware.device == "cuda" and Settings.load().trials_per_gpu):
        seconds |= measure_concurrent_seconds(args.data, encodings, process_count)
    forward_pass_count = 3 * recipe.images * recipe.epochs + recipe.val_images
    macs = forward_pass_count * sum(space.cost(encoding).macs or 0 for encoding in encodings)
    peak_macs = measure_peak_macs(hardware.device, torch.bfloat16 if hardware.bf16 else torch.float32)
    report = {
        "hardware": hardware.model_dump(),
        "seconds": seconds,
        "ratio": {variant: seconds["plain"] / duration for variant, duration in seconds.items()},
        "accuracy": accuracies,
        "peak_gflops": 2 * peak_macs / 1e9,
        "share_of_peak": macs / seconds["auto"] / peak_macs,
    }
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
