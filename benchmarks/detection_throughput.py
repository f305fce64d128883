"""Detection trials per hour through the whole service, against a plain PyTorch loop on the same cores.

Both train the same necks in the same detector on the same number of images. The plain loop uses float32, a
DataLoader, AdamW, and nasmith's loss and evaluator. The service's time includes decoding the images and
caching the backbone's feature maps; the plain loop's time starts after decoding and building the network.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks.throughput import run_service
from nasmith.data.prepare import open_cached_dataset
from nasmith.schemas.job import Job
from nasmith.schemas.resolved import ResolvedRecipe
from nasmith.settings import Settings
from nasmith.space import create_job_space
from nasmith.tasks.criterion import CriterionContext
from nasmith.tasks.detection.loader import DetectionLoader


def run_plain_trial(job: Job, cache: Path, frozen: bool, encoding: Any) -> tuple[float, float]:
    """Train `encoding` with the plain loop, with the backbone `frozen` or not. Return its seconds and AP."""
    torch.set_num_threads(1)
    dataset = open_cached_dataset(cache, job.data.fingerprint) if job.data else None
    assert job.data and dataset
    recipe = ResolvedRecipe.from_recipe(job.spec.proxy, backbone="trained")
    space = create_job_space(job.spec, job.problem, proxy=True)
    network: Any = space.build(encoding)
    space.initialize(network, encoding)
    network.backbone.requires_grad_(not frozen).freeze_batch_norm = True
    criterion = space.create_criterion(encoding, CriterionContext(dataset, "cpu", recipe, "ap", {}))

    def create_loader(split: str, count: int | None) -> Any:
        batches = DetectionLoader(dataset, split, torch.device("cpu")).view(
            count, space.get_input_spec(encoding)
        )
        samples: Any = [
            (images[0].contiguous(), targets[0]) for images, targets in batches.iterate_in_order(1)
        ]
        is_train = split == "train"
        return DataLoader(
            samples, recipe.batch_size, is_train, collate_fn=_collate_samples, drop_last=is_train
        )

    train, val = create_loader("train", recipe.images), create_loader("val", recipe.val_images)
    started, step_count = time.perf_counter(), round(recipe.epochs * len(train))
    optimizer = torch.optim.AdamW([{"params": part.parameters()} for part in (network.backbone, network.top)])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [2e-4, 1e-2], step_count)
    network.train()
    for images, targets in islice(chain.from_iterable(repeat(train)), step_count):
        optimizer.zero_grad()
        criterion.compute_loss(network(images), targets).backward()
        optimizer.step()
        schedule.step()
    network.eval()
    with torch.no_grad():
        metrics = criterion.evaluate((network(images), targets) for images, targets in val)
    return time.perf_counter() - started, metrics["ap"]


def _collate_samples(samples: list[Any]) -> tuple[torch.Tensor, list[Any]]:
    return torch.stack([image for image, _ in samples]), [target for _, target in samples]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=24, help="The plain loop runs one trial per core.")
    parser.add_argument("--cores", type=int, default=min(4, os.cpu_count() or 1))
    args = parser.parse_args()
    spec = {
        "data": {"path": str(args.data.resolve())},
        "space": "nas_fpn",
        "agent": "random",
        "budget": {"trials": args.trials},
        "halving": {"levels": 1},
        "final": False,
        "seed": args.seed,
    }
    with tempfile.TemporaryDirectory() as home:
        settings = Settings(home=Path(home), url=None, database_url=None, cpus=args.cores, gpus=0)
        job, trials, seconds = run_service(spec, settings)
        compared_trials, service_rate = trials[: args.cores], 3600 * len(trials) / seconds
        result = {
            "nasmith": {
                "trials_per_hour": service_rate,
                "ap": np.mean([t.metrics["ap"] for t in compared_trials]),
            }
        }
        with ProcessPoolExecutor(args.cores, multiprocessing.get_context("spawn")) as pool:
            for label, frozen in (("frozen", True), ("whole", False)):
                trial = partial(run_plain_trial, job, settings.ensure_directory("cache"), frozen)
                mean_seconds, ap = np.mean(
                    list(pool.map(trial, [t.encoding for t in compared_trials])), axis=0
                )
                plain_rate = 3600 * args.cores / mean_seconds
                result[label] = {"trials_per_hour": plain_rate, "ap": ap, "ratio": service_rate / plain_rate}
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
