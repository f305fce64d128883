"""One search for three tasks against three searches for one, on generated scenes. Runs are saved.

Every search runs the same number of steps. Each mask is then trained from scratch with the same recipe, and
tested. Times are CPU times, so other load has little effect on them.
"""

import argparse
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy import stats

from nasmith.agents.moves import draw
from nasmith.data import digits
from nasmith.data.formats.multitask import MANIFEST_NAME, Manifest
from nasmith.jobs.local_job import LocalJob
from nasmith.schemas.job_spec import JobSpec
from nasmith.supernet.trainer import create_supernet_trainer, extract_subnets
from nasmith.training.trainer_factory import TrainerFactory

TASKS = ("classification", "detection", "segmentation")
SPLIT_SIZES = {"train": 4000, "val": 100, "test": 500}


def write_scenes(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    entries = []
    for split, count in SPLIT_SIZES.items():
        for index, scene in enumerate(digits.generate_scenes(split, count)):
            image, mask = f"{split}-{index}.png", f"{split}-{index}-mask.png"
            Image.fromarray(scene.image).save(directory / image)
            Image.fromarray(scene.mask * np.uint8(scene.label + 1)).save(directory / mask)
            annotation = {"box": [corner / digits.IMAGE_SIZE for corner in scene.box], "label": scene.label}
            entries.append(
                {"image": image, "split": split, "label": scene.label, "objects": [annotation], "mask": mask}
            )
    tasks = {
        task: {"classes": ["background"] * (task == "segmentation") + digits.CLASS_NAMES} for task in TASKS
    }
    manifest = Manifest.parse({"tasks": tasks, "images": entries, "flip": False})
    (directory / MANIFEST_NAME).write_text(manifest.model_dump_json())


def create_factory(scenes: Path, task: str, algorithm: str, steps: int) -> TrainerFactory:
    recipe = {"batch_size": 16, "lr": 0.01, "augment": {"shift": 0.1, "zoom": 0}}
    spec = {
        "data": {"path": str(scenes), "size": 64, "task": task},
        "space": {"name": "fbnetv5", "width": 32, "head_depth": 1},
        "agent": {"algorithm": algorithm, "steps": steps},
        "proxy": recipe,
        "final": {**recipe, "epochs": steps * 16 / SPLIT_SIZES["train"]},
    }
    return LocalJob(JobSpec.parse(spec)).create_trainer_factory()


def search_masks(factories: dict[str, TrainerFactory], seed: int) -> tuple[float, dict[str, Any]]:
    """Train one supernet for all `factories`, and return the CPU seconds and the mask of each task."""
    trainer = create_supernet_trainer(factories, seed)
    started = time.process_time()
    trainer.run()
    seconds = time.process_time() - started
    return seconds, {subnet.task: subnet.encoding for subnet in extract_subnets(trainer, factories, seed)[0]}


def run_seed(output_directory: Path, steps: int, seed: int) -> Any:
    """Return the results for `seed`, computing and saving them unless `output_directory` has them."""
    if not (path := output_directory / f"{seed}.json").exists():
        torch.set_num_threads(1)
        factories = {
            task: create_factory(output_directory / "scenes", task, "reinforce", steps) for task in TASKS
        }
        # All tasks must get the images in the same order, and each job above ordered them by its labels.
        multitask_factory = create_factory(output_directory / "scenes", "all", "reinforce", steps)
        shared = {
            task: TrainerFactory(factory.job, multitask_factory.dataset.select_task(task), factory.hardware)
            for task, factory in factories.items()
        }
        seconds, masks = search_masks(shared, seed)
        result: dict[str, Any] = {"seconds": seconds, "tasks": {}}
        for task, factory in factories.items():
            single_seconds, single_masks = search_masks(
                {task: create_factory(output_directory / "scenes", task, "single", steps)}, seed
            )
            space, rng = factory.space, Random(seed)
            target_macs = space.cost(masks[task]).macs or 0
            candidates = (draw(space, rng) for _ in range(200))
            candidates = (mask for mask in candidates if space.key(mask) != space.key(masks[task]))
            random_mask = min(candidates, key=lambda mask: abs((space.cost(mask).macs or 0) - target_macs))
            rows = {}
            for label, mask in (
                ("shared", masks[task]),
                ("alone", single_masks[task]),
                ("random", random_mask),
            ):
                trainer = factory.create_trainer(space, mask, factory.job.spec.final, seed)
                trainer.run()
                score = factory.evaluate_test(trainer, space, mask).metrics[factory.job.metric]
                rows[label] = {"mask": mask, "macs": space.cost(mask).macs, "score": 100 * score}
            result["tasks"][task] = {"seconds": single_seconds, **rows}
        path.write_text(json.dumps(result))
    return json.loads(path.read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="A directory for only this benchmark.")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    if not (args.out / "scenes" / MANIFEST_NAME).exists():
        write_scenes(args.out / "scenes")
    with ProcessPoolExecutor(len(args.seeds), multiprocessing.get_context("spawn")) as pool:
        runs = list(pool.map(partial(run_seed, args.out, args.steps), args.seeds))
    for run in runs:
        total = sum(task["seconds"] for task in run["tasks"].values())
        print(f"one search {run['seconds']:.0f} s, three {total:.0f} s: {total / run['seconds']:.1f}x")
    print("| Task | Mask | Test score | Multiply-adds | Blocks as in `shared` | Lead of `shared` |")
    for task in TASKS:
        shared_rows = [run["tasks"][task]["shared"] for run in runs]
        for label in ("shared", "alone", "random"):
            rows, difference = [run["tasks"][task][label] for run in runs], ""
            scores = np.array([[row["score"] for row in group] for group in (shared_rows, rows)])
            if label != "shared" and len(runs) > 1:
                low, high = stats.ttest_rel(scores[0], scores[1]).confidence_interval()
                difference = f"{(scores[0] - scores[1]).mean():+.1f} ({low:+.1f} to {high:+.1f})"
            agreement = np.equal([row["mask"] for row in shared_rows], [row["mask"] for row in rows]).mean()
            macs = np.mean([row["macs"] for row in rows]) / 1e6
            score = scores[1].mean()
            print(f"| {task} | `{label}` | {score:.1f} | {macs:.1f}M | {agreement:.0%} | {difference} |")


if __name__ == "__main__":
    main()
