"""Checks the decision on horizontal flips against generated and real datasets with known answers."""

import argparse
import string
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import mirroring_data as generated
from nasmith.data import digits
from nasmith.data.dataset import Dataset, Split
from nasmith.data.mirroring.decision import resolve_mirroring
from nasmith.data.prepare import prepare
from nasmith.schemas.data import DataSpec
from nasmith.settings import Settings

Case = tuple[str, bool, Dataset]
"""A name, the expected value of `flip`, and the dataset."""


def generate_cases(seed: int, photographs: Dataset | None) -> Iterator[Case]:
    """Yield generated cases. Images of `photographs`, if given, serve as one type of background."""
    backgrounds: dict[str, generated.Background] = {
        "noise": generated.draw_noise,
        "clutter": generated.draw_clutter,
    }
    if photographs:
        images = photographs.splits["train"].images
        backgrounds["photographs"] = lambda rng, size: Image.fromarray(rng.choice(images)).resize(
            (size, size)
        )
    arrow, polygons = generated.draw_arrow, generated.create_polygons(40)
    arrows = [arrow, generated.mirror_shape(arrow)]
    line_arrows = [generated.draw_line_arrow, generated.mirror_shape(generated.draw_line_arrow)]
    vertical_arrows = [generated.rotate_shape(arrow, degrees) for degrees in (90, 270)]
    signs = [generated.create_sign(shape) for shape in (*arrows, *vertical_arrows, *polygons[:4])]
    words = [generated.create_text(word) for word in ("stop", "exit", "open", "sale", "push")]
    numerals, letters = (
        [*map(generated.create_text, text)] for text in (string.digits, string.ascii_lowercase)
    )
    by_position, small = {"x_ranges": [(0, 0.4), (0.6, 1)]}, {"size": 128, "scales": (0.15, 0.3)}
    classification: list[tuple[str, bool, list[generated.Shape], int, dict[str, Any]]] = [
        ("arrows", False, arrows, 12, {}),
        ("arrows", False, arrows, 40, {}),
        ("arrows at 32 pixels", False, arrows, 100, {"size": 32}),
        ("small arrows", False, arrows, 150, small),
        ("line arrows", False, line_arrows, 50, {}),
        ("arrows among 10 classes", False, arrows + polygons[:8], 30, {}),
        ("arrows among 42 classes", False, arrows + polygons, 50, {}),
        ("signs", False, signs, 40, {}),
        ("words", False, words, 40, {"scales": (0.6, 0.95)}),
        ("digits", False, numerals, 30, {}),
        ("letters", False, letters, 30, {}),
        ("position", False, polygons[:1] * 2 + polygons[1:3], 40, by_position | small),
        ("vertical arrows", True, vertical_arrows, 40, {}),
        ("polygons", True, polygons[:3], 10, {}),
        ("polygons", True, polygons[:20], 30, {}),
    ]
    localization: list[tuple[str, bool, list[generated.Shape], int, dict[str, Any]]] = [
        ("arrows", False, arrows, 12, small),
        ("arrows among 10 classes", False, line_arrows + polygons[:8], 30, small),
        ("digits", False, numerals, 20, small),
        ("position", False, polygons[:1] * 2 + polygons[1:5], 20, by_position | small),
        ("polygons", True, polygons[:6], 30, small),
        ("distinct polygons by position", True, polygons[:4], 60, by_position | small),
    ]
    tasks = {"classification": classification, "detection": localization, "segmentation": localization}
    for task, cases in tasks.items():
        for name, expected, shapes, count, options in cases:
            for background_name, background in backgrounds.items():
                dataset = generated.generate_dataset(
                    task, shapes, count, background=background, seed=seed, **options
                )
                yield f"{task}: {name} on {background_name}, {count} per class", expected, dataset
    for count in (200, 600, 2000):
        scenes = list(digits.generate_scenes("train", count, seed))
        train = Split(
            np.stack([scene.image for scene in scenes]), np.array([scene.label for scene in scenes])
        )
        yield (
            f"handwritten digits, {count} images",
            False,
            generated.assemble_dataset("classification", 10, train),
        )


def subsample_cases(name: str, dataset: Dataset, seed: int) -> Iterator[Case]:
    """Yield `dataset`, which must be safe to flip, and random subsets of its training images."""
    yield name, True, dataset
    train, rng = dataset.splits["train"], np.random.default_rng(seed)
    for count in (60, 200, 600):
        if len(dataset.summary.classes) * 6 <= count < len(train):
            indices = rng.permutation(len(train))[:count]
            masks = None if train.masks is None else train.masks[indices]
            subset = Split(
                train.images[indices], train.labels[indices], train.boxes and train.boxes.take(indices), masks
            )
            yield f"{name}, {count} images", True, replace(dataset, splits={"train": subset})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, nargs="*", default=[], help="Datasets that are safe to flip.")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    cache = Settings.load().ensure_directory("cache")
    datasets = {
        path.name: prepare(DataSpec(path=str(path.resolve())), cache=cache) for path in arguments.data
    }
    groups = [generate_cases(arguments.seed, next(iter(datasets.values()), None))]
    groups += [subsample_cases(name, dataset, arguments.seed) for name, dataset in datasets.items()]
    results, max_seconds = [], 0.0
    for name, expected, dataset in (case for group in groups for case in group):
        start = time.process_time()
        summary = resolve_mirroring(dataset)
        seconds = time.process_time() - start
        max_seconds = max(max_seconds, seconds)
        results.append((expected, summary.flip))
        print(
            f"{'ok' if summary.flip == expected else 'WRONG':5} {seconds:4.1f} s  {name}. {summary.notes[-1]}"
        )
    for expected, description in ((False, "Unsafe to flip"), (True, "Safe to flip")):
        decisions = [flip for label, flip in results if label == expected]
        print(f"{description}: {decisions.count(expected)} of {len(decisions)} decided correctly")
    print(f"At most {max_seconds:.1f} CPU seconds for a dataset")


if __name__ == "__main__":
    main()
