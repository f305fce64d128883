"""Images of colored rectangles, annotated in each format."""

import json
from random import Random

import numpy as np
from PIL import Image, ImageDraw

from tests.data.samples import encode_image, write_file

COLORS = {"blue": (0, 0, 255), "green": (0, 255, 0), "red": (255, 0, 0)}
CLASS_NAMES = list(COLORS)
WIDTH, HEIGHT = 96, 64
SCENE_IDS = {"train": range(12), "val": range(12, 16), "test": range(16, 20)}


def create_scene(scene_id):
    """Return the image of `scene_id`, and the class name and corners of its objects, which never overlap."""
    rng, image, objects = Random(scene_id), Image.new("RGB", (WIDTH, HEIGHT), (100 + scene_id,) * 3), []
    for column in range(1 + scene_id % 2):
        left, top = 48 * column + rng.randrange(2, 14), rng.randrange(2, 26)
        corners = (left, top, left + rng.randrange(18, 32), top + rng.randrange(18, 36))
        name = CLASS_NAMES[(scene_id + column) % 3]
        ImageDraw.Draw(image).rectangle(np.subtract(corners, (0, 0, 1, 1)).tolist(), COLORS[name])
        objects.append((name, corners))
    return image, objects


def format_voc_xml(objects, size=(WIDTH, HEIGHT)):
    template = (
        "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    )
    boxes = "".join(template.format(name, *corners) + "</object>" for name, corners in objects)
    return f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>{boxes}</annotation>"


def format_yolo_labels(objects):
    return "".join(
        f"{CLASS_NAMES.index(name)} {(x0 + x1) / 2 / WIDTH} {(y0 + y1) / 2 / HEIGHT} "
        f"{(x1 - x0) / WIDTH} {(y1 - y0) / HEIGHT}\n"
        for name, (x0, y0, x1, y1) in objects
    )


def create_coco_json(scene_ids, ids=(1, 2, 3), path="{n}.png"):
    annotations = [
        {
            "id": 0,
            "image_id": n,
            "category_id": ids[CLASS_NAMES.index(name)],
            "bbox": [x0, y0, x1 - x0, y1 - y0],
        }
        for n in scene_ids
        for name, (x0, y0, x1, y1) in create_scene(n)[1]
    ]
    return {
        "images": [{"id": n, "file_name": path.format(n=n), "width": -1, "height": -1} for n in scene_ids],
        "categories": [
            {"id": category_id, "name": name} for category_id, name in zip(ids, CLASS_NAMES, strict=True)
        ],
        "annotations": annotations,
    }


def write_detection_scenes(root, images, labels, edit=lambda text: text, **coco_options):
    """Write a detection dataset under `root`, in the format that the suffix of `labels` selects.

    `images` and `labels` are path templates with the split `{s}` and the scene ID `{n}`. `edit` transforms
    the text of each annotation file.
    """
    for split, scene_ids in SCENE_IDS.items():
        for n in scene_ids:
            image, objects = create_scene(n)
            write_file(root / images.format(s=split, n=n), encode_image(image))
            if not labels.endswith("json"):
                text = (
                    format_voc_xml(objects) if labels.lower().endswith("xml") else format_yolo_labels(objects)
                )
                write_file(root / labels.format(s=split, n=n), edit(text).encode())
        if labels.endswith("json"):
            write_file(
                root / labels.format(s=split),
                edit(json.dumps(create_coco_json(scene_ids, **coco_options))).encode(),
            )
    if labels.endswith("txt"):
        write_file(root / "data.yaml", f"train: C:\\gone\\train\\images\nnames: {CLASS_NAMES}\n".encode())
    return root


def create_mask(scene_id):
    """Return the mask of `scene_id`: 0 for the background, then 1 to 3 in the order of `CLASS_NAMES`."""
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    for name, (left, top, right, bottom) in create_scene(scene_id)[1]:
        mask[top:bottom, left:right] = 1 + CLASS_NAMES.index(name)
    return mask


def write_segmentation_scenes(
    root, images="{s}/images/{n}.png", masks="{s}/masks/{n}.png", save=Image.fromarray
):
    for split, scene_ids in SCENE_IDS.items():
        for n in scene_ids:
            write_file(root / images.format(s=split, n=n), encode_image(create_scene(n)[0]))
            image_format = "JPEG" if masks.endswith("jpg") else "PNG"
            write_file(root / masks.format(s=split, n=n), encode_image(save(create_mask(n)), image_format))
    return root


def write_multitask_scenes(root):
    """Write a dataset under `root` with masks, boxes, and the first object's class as the image label."""
    entries = [
        {
            "image": f"{split}/images/{n}.png",
            "split": split,
            "label": n % 3,
            "objects": [
                {"box": np.divide(box, (WIDTH, HEIGHT) * 2).tolist(), "label": CLASS_NAMES.index(name)}
                for name, box in objects
            ],
            "mask": f"{split}/masks/{n}.png",
        }
        for n, (split, objects) in EXPECTED_SCENES.items()
    ]
    classes = {
        "segmentation": ["background", *CLASS_NAMES],
        "detection": CLASS_NAMES,
        "classification": CLASS_NAMES,
    }
    manifest = {"tasks": {task: {"classes": names} for task, names in classes.items()}, "images": entries}
    write_file(write_segmentation_scenes(root) / "multitask.json", json.dumps(manifest).encode())
    return root


def extract_scenes(dataset):
    """Map each scene ID in `dataset` to its split and objects, in the form of `EXPECTED_SCENES`."""
    scenes = {}
    for name, split in dataset.splits.items():
        for row, image in enumerate(split.images):
            boxes = split.boxes.take(np.array([row]))
            corners = (boxes.corners * ([WIDTH, HEIGHT] * 2)).round().astype(int).tolist()
            objects = [
                (dataset.summary.classes[c], tuple(b)) for c, b in zip(boxes.labels, corners, strict=True)
            ]
            scenes[int(image[0, 0, 0]) - 100] = (name, objects)
    return scenes


EXPECTED_SCENES = {
    n: (split, create_scene(n)[1]) for split, scene_ids in SCENE_IDS.items() for n in scene_ids
}
