"""Seconds to check, score and predict on generated inputs of a typical size, and of ten times that.

The images are small, so that the figures show the cost per file and per box, and not that of decoding.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.commands import time_command
from nasmith.settings import Settings
from nasmith.tasks.detection.anchor_matcher import DetectionTarget
from nasmith.tasks.detection.coco_metrics import CocoEvaluation

IMAGE_SIZE, CLASS_COUNT, BOXES_PER_IMAGE = 64, 80, 7
"""COCO's training set has about as many boxes per image, each with a polygon, in 118,000 images."""


def write_images(directory: Path, count: int) -> Iterator[str]:
    """Write `count` random JPEG files into `directory`, and yield their relative paths."""
    rng = np.random.default_rng(0)
    for index in range(count):
        path = directory / f"class{index % CLASS_COUNT}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize(
            (IMAGE_SIZE, IMAGE_SIZE)
        ).save(path)
        yield str(path.relative_to(directory))


def generate_coco_json(names: list[str]) -> str:
    rng = np.random.default_rng(0)
    boxes = rng.uniform(4, IMAGE_SIZE / 2, (BOXES_PER_IMAGE * len(names), 4)).round(2).tolist()
    polygons = rng.uniform(0, IMAGE_SIZE, (100, 1, 56)).round(2).tolist()
    annotations = [
        {
            "id": n,
            "image_id": n // BOXES_PER_IMAGE,
            "category_id": n % CLASS_COUNT,
            "bbox": box,
            "segmentation": polygons[n % 100],
        }
        for n, box in enumerate(boxes)
    ]
    images = [
        {"id": n, "file_name": name, "width": IMAGE_SIZE, "height": IMAGE_SIZE}
        for n, name in enumerate(names)
    ]
    categories = [{"id": n, "name": f"thing{n}"} for n in range(CLASS_COUNT)]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


def time_scoring(count: int) -> float:
    """Return the seconds to compute the COCO AP of `count` images with 100 detections each."""
    targets, detections = [], []
    for _ in range(count):
        boxes = (torch.rand(BOXES_PER_IMAGE, 2, 2) * 100).cumsum(1).flatten(1)
        labels = torch.randint(CLASS_COUNT, [BOXES_PER_IMAGE])
        targets.append(DetectionTarget(boxes, labels, torch.zeros(BOXES_PER_IMAGE, dtype=torch.bool), None))
        matches = torch.randint(BOXES_PER_IMAGE, [100])
        detections.append(
            (
                boxes[matches] + torch.rand(100, 4),
                torch.rand(100),
                (labels[matches] + torch.randint(3, [100])) % CLASS_COUNT,
            )
        )
    started = time.perf_counter()
    CocoEvaluation(targets, detections, CLASS_COUNT, 100).compute_precisions()
    return round(time.perf_counter() - started, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[11_800, 118_000])
    parser.add_argument("--model", type=Path, help="An exported classifier, to time `predict`.")
    args = parser.parse_args()
    for count in args.images:
        with tempfile.TemporaryDirectory() as temp_directory:
            settings, directory = Settings(home=Path(temp_directory, "home")), Path(temp_directory, "data")
            names = list(write_images(directory, count))
            report = {"images": count, "check_folders": time_command(settings, "data", "check", directory)}
            if args.model:
                report["predict"] = time_command(settings, "predict", args.model, directory)
            report["coco_mb"] = (directory / "instances.json").write_text(generate_coco_json(names)) // 10**6
            report["check_coco"] = time_command(settings, "data", "check", directory)
            print(json.dumps({**report, "score_a_twentieth": time_scoring(count // 20)}), flush=True)


if __name__ == "__main__":
    main()
