"""Compares nasmith's reader and AP with pycocotools on a COCO file, using synthetic detections."""

import argparse
from pathlib import Path

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import box_convert

from nasmith.data.files import IMAGE_SUFFIXES, scan_files
from nasmith.data.formats.box_repair import normalize_boxes
from nasmith.data.formats.coco import read_coco
from nasmith.data.formats.image_index import ImageIndex
from nasmith.data.images import read_geometry
from nasmith.tasks.detection.anchor_matcher import DetectionTarget
from nasmith.tasks.detection.coco_metrics import CocoEvaluation, summarize_precisions

INPUT_SCALE = torch.tensor([384, 288] * 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", type=Path)
    parser.add_argument("images", type=Path)
    args = parser.parse_args()
    images = [file for file in scan_files(args.images) if file.suffix in IMAGE_SUFFIXES]
    labels = read_coco(scan_files(args.annotations), ImageIndex(images))
    frames = [read_geometry(entry.image) for entry in labels.images]
    boxes, _ = normalize_boxes(labels, frames, "auto")
    reference = COCO(args.annotations)
    image_ids = {image["file_name"]: identifier for identifier, image in reference.imgs.items()}
    class_ids = {category["name"]: identifier for identifier, category in reference.cats.items()}
    torch.manual_seed(0)
    targets, detections, results = [], [], []
    for index, (entry, frame) in enumerate(zip(labels.images, frames, strict=True)):
        target_boxes, classes, crowd = map(torch.tensor, boxes.take(np.array([index]))[1:])
        targets.append(DetectionTarget(target_boxes * INPUT_SCALE, classes, crowd))
        repeated = target_boxes.repeat(2, 1)
        predicted = repeated + 0.08 * torch.randn_like(repeated) * (repeated[:, 2:] - repeated[:, :2]).repeat(
            1, 2
        )
        detections.append((predicted * INPUT_SCALE, torch.rand(len(repeated)), classes.repeat(2)))
        coco_boxes = box_convert(predicted * torch.tensor(frame.upright_size * 2), "xyxy", "xywh")
        for box, score, label in zip(
            coco_boxes.tolist(), *(part.tolist() for part in detections[-1][1:]), strict=True
        ):
            ids = {"image_id": image_ids[entry.image.name], "category_id": class_ids[labels.classes[label]]}
            results.append({"bbox": box, "score": score, **ids})
    coco_eval = COCOeval(reference, reference.loadRes(results), "bbox")
    coco_eval.evaluate()
    coco_eval.accumulate()
    coco_eval.summarize()
    print("pycocotools:", {"ap": float(coco_eval.stats[0]), "ap50": float(coco_eval.stats[1])})
    evaluation = CocoEvaluation(targets, detections, len(labels.classes), 100)
    print("nasmith:    ", summarize_precisions(evaluation.compute_precisions()))


if __name__ == "__main__":
    main()
