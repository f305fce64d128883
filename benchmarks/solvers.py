"""Memory and time of one training step of an implicit neck, as a function of the solver's step count."""

import argparse
import time
from itertools import accumulate
from typing import Any

import torch
from torch.profiler import profile

from nasmith.schemas.data import Problem
from nasmith.space import make_space
from nasmith.training.device import retain_freed_memory


def measure_training_step(solver: str, steps: int, width: int, image_size: int) -> tuple[float, float]:
    """Return the peak tensor megabytes and the lowest of three durations. The solver never stops early."""
    settings = {"width": width, "steps": [steps], "tolerances": [1e-30], "pretrained": False}
    space = make_space("ifpn", settings, Problem(1, (image_size, image_size), "detection"))
    tolerance = {"tolerance": 1e-30} if solver == "broyden" else {}
    encoding = space.parse({"form": "pyramid", "blocks": 1, "solver": solver, "steps": steps, **tolerance})
    network: Any = space.build(encoding)
    network.to(memory_format=torch.channels_last)
    with torch.no_grad():
        feature_maps = network.backbone(
            torch.randn(2, 3, image_size, image_size).to(memory_format=torch.channels_last)
        )

    def run_step() -> float:
        start = time.perf_counter()
        loss = torch.stack(
            [(x * torch.randn_like(x)).sum() for x in next(network.top.neck.iterate_pyramids(feature_maps))]
        )
        loss.sum().backward()
        return time.perf_counter() - start

    seconds = min(run_step() for _ in range(3))
    with profile(profile_memory=True) as profiled:
        run_step()
    events = sorted(profiled.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]")) / 1e6, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[2, 4, 8, 16, 32])
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--side", type=int, default=384)
    args = parser.parse_args()
    torch.set_num_threads(1)
    retain_freed_memory()
    print(f"| Steps | {' | '.join(map(str, args.steps))} |")
    for solver in ("unroll", "broyden"):
        cells = (measure_training_step(solver, steps, args.width, args.side) for steps in args.steps)
        row = " | ".join(f"{megabytes:.0f} MB, {seconds:.2f} s" for megabytes, seconds in cells)
        print(f"| `{solver}` | {row} |")


if __name__ == "__main__":
    main()
