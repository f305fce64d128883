import json
import re

import numpy as np
import pytest
from PIL import Image

from nasmith.data.archive import pack_dataset
from nasmith.errors import DataError
from tests.data.samples import encode_image, get_split_sizes, prepare_dataset, write_file
from tests.data.test_archive import unpack_upload
from tests.support.scenes import (
    CLASS_NAMES,
    EXPECTED_SCENES,
    HEIGHT,
    SCENE_IDS,
    WIDTH,
    create_coco_json,
    create_scene,
    extract_scenes,
    format_voc_xml,
    write_detection_scenes,
)

VOC = ("{s}/{n}.png", "{s}/{n}.xml")
YOLO = ("{s}/images/{n}.png", "{s}/labels/{n}.txt")
COCO = ("{s}/{n}.png", "{s}/_annotations.coco.json")


def convert_yolo_to_polygons(text):
    rows = [[float(value) for value in line.split()] for line in text.splitlines()]
    return "".join(
        f"{c:.0f} {x - w / 2} {y} {x} {y - h / 2} {x + w / 2} {y + h / 2}\n" for c, x, y, w, h in rows
    )


def convert_coco_to_polygons(text):
    data = json.loads(text)
    for annotation in data["annotations"]:
        x, y, w, h = annotation["bbox"]
        annotation |= {"bbox": [], "segmentation": [[x, y, x + w, y, x, y + h]]}
    return json.dumps(data)


CASES = {
    "voc": (*VOC, {}),
    "voc in uppercase": ("Set/{s}/Photos/{n}.PNG", "Set/{s}/Annotations/{n}.XML", {}),
    "voc with decimals": (*VOC, {"edit": lambda text: re.sub(r"(\d)<", r"\1.0 <", text)}),
    "yolo": (*YOLO, {}),
    "yolo with splits inside images": ("Images/{s}/{n}.png", "Labels/{s}/{n}.txt", {}),
    "yolo from cvat": ("obj_{s}_data/{n}.png", "obj_{s}_data/{n}.txt", {}),
    "yolo from windows": (*YOLO, {"edit": lambda text: "\ufeff\r\n" + text.replace("\n", " \r\n\r\n")}),
    "yolo with commas": (*YOLO, {"edit": lambda text: text.replace(" ", ",")}),
    "yolo with decimal commas": (*YOLO, {"edit": lambda text: text.replace(" ", "\t").replace(".", ",")}),
    "yolo with scores": (*YOLO, {"edit": lambda text: text.replace("\n", " 0.9\n")}),
    "yolo polygons": (*YOLO, {"edit": convert_yolo_to_polygons}),
    "coco": (*COCO, {}),
    "coco as published": ("{s}2017/{n}.png", "annotations/instances_{s}2017.json", {"ids": (0, 7, 90)}),
    "coco with stale paths": ("images/{n}.png", "{s}.json", {"path": "D:\\old\\Images\\{n}.JPG"}),
    "coco from label studio": ("images/a {n}.png", "{s}.json", {"path": "/data/upload/1/a%20{n}.png"}),
    "coco polygons": (*COCO, {"edit": convert_coco_to_polygons}),
}


@pytest.mark.parametrize("case", CASES)
def test_all_layouts_yield_same_boxes(data_directory, case):
    images, labels, options = CASES[case]
    dataset = prepare_dataset(write_detection_scenes(data_directory, images, labels, **options))
    assert extract_scenes(dataset) == EXPECTED_SCENES
    summary = dataset.summary
    assert (summary.task, summary.format) == ("detection", case.split()[0])
    assert (summary.classes, summary.repairs) == (CLASS_NAMES, [])
    assert (summary.size, summary.splits["train"].boxes) == ((HEIGHT, WIDTH), 18)


@pytest.mark.parametrize("layout", [VOC, YOLO, COCO])
def test_upload_includes_annotations(data_directory, tmp_path, layout):
    uploaded = unpack_upload(
        tmp_path, b"".join(pack_dataset(write_detection_scenes(data_directory, *layout)))
    )
    assert prepare_dataset(uploaded).summary == prepare_dataset(data_directory).summary


def test_coco_category_ids_may_differ_between_splits(data_directory):
    write_detection_scenes(data_directory, *COCO, ids=(0, 7, 90))
    write_file(
        data_directory / COCO[1].format(s="val"),
        json.dumps(create_coco_json(SCENE_IDS["val"], (90, 0, 7))).encode(),
    )
    assert extract_scenes(prepare_dataset(data_directory)) == EXPECTED_SCENES


def test_coco_splits_may_reuse_file_names(data_directory):
    for split, image_ids in SCENE_IDS.items():
        coco = create_coco_json(image_ids)
        for index, (entry, number) in enumerate(zip(coco["images"], image_ids, strict=True)):
            entry["file_name"] = f"{index}.png"
            write_file(data_directory / split / entry["file_name"], encode_image(create_scene(number)[0]))
        write_file(data_directory / "annotations" / f"{split}.json", json.dumps(coco).encode())
    assert extract_scenes(prepare_dataset(data_directory)) == EXPECTED_SCENES


@pytest.mark.parametrize(
    ("labels", "list_path", "line"),
    [
        ("Annotations/{n}.xml", "ImageSets/Main/{s}.txt", "{n}"),
        ("labels/{n}.txt", "{s}.txt", "/old/images/{n}.png"),
    ],
)
def test_split_lists_assign_splits(data_directory, labels, list_path, line):
    write_detection_scenes(data_directory, "JPEGImages/{n}.png", labels)
    for split, image_ids in {**SCENE_IDS, "trainval": range(16)}.items():
        write_file(
            data_directory / list_path.format(s=split),
            "\r\n".join(line.format(n=n) for n in image_ids).encode(),
        )
    assert (
        extract_scenes(dataset := prepare_dataset(data_directory)) == EXPECTED_SCENES
        and not dataset.summary.repairs
    )


def test_yolo_config_sets_directories_and_literal_class_names(data_directory):
    write_detection_scenes(data_directory, *YOLO)
    for old, new in {"train": "a", "val": "b", "test": "c"}.items():
        (data_directory / old).rename(data_directory / new)
    write_file(
        data_directory / "data.yaml",
        b"train: ../a/images\nval: /x/b\ntest: c/images\rnames:\n  0: no\n  2: 007\n  1: null",
    )
    assert (get_split_sizes(summary := prepare_dataset(data_directory).summary), summary.classes) == (
        [12, 4, 4],
        ["no", "null", "007"],
    )


def test_generated_splits_start_with_every_class(data_directory):
    dataset = prepare_dataset(write_detection_scenes(data_directory, "{n}.png", "{n}.xml"))
    assert {n: objects for n, (_, objects) in extract_scenes(dataset).items()} == {
        n: create_scene(n)[1] for n in range(20)
    }
    for split in dataset.splits.values():
        assert set(split.boxes.take(np.arange(3)).labels) == {0, 1, 2}


def test_invalid_boxes_are_repaired_and_reported(data_directory):
    write_detection_scenes(data_directory, *VOC)
    cases = {0: (30, 40, 10, 20), 1: (80, -9, 200, 20), 2: (10, 10, 10, 30), 3: (200, 10, 300, 30)}
    for n, box in cases.items():
        write_file(
            data_directory / f"train/{n}.xml",
            format_voc_xml([("RED", box)] if n else [("red", box)]).encode(),
        )
    write_file(
        data_directory / "train/4.xml",
        format_voc_xml([("red", (20, 20, 40, 60))], (2 * WIDTH, 2 * HEIGHT)).encode(),
    )
    objects_by_image, repairs = (
        extract_scenes(dataset := prepare_dataset(data_directory)),
        " ".join(dataset.summary.repairs),
    )
    expected = [[("red", (10, 20, 30, 40))], [("red", (80, 0, 96, 20))], [], [], [("red", (10, 10, 20, 30))]]
    assert [objects_by_image[n][1] for n in range(5)] == expected
    for pattern in (
        r"inverted.*?: train/0",
        r"Clipped.*?: train/1",
        r"area.*?: train/2.png, train/3",
        "RED as red",
    ):
        assert re.search(pattern, repairs)


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("drawn_on", ["upright", "stored"])
def test_boxes_follow_exif_orientation(data_directory, orientation, drawn_on):
    write_detection_scenes(data_directory, *VOC)
    image, objects = create_scene(0)
    inverse_transpose = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}[orientation]
    stored, exif = image.transpose(Image.Transpose(inverse_transpose)), Image.Exif()
    exif[0x112] = orientation
    write_file(data_directory / "train/0.png", encode_image(stored, exif=exif))
    if drawn_on == "stored":
        box = stored.getchannel("B").point(lambda value: 255 * (value == 255)).getbbox()
        write_file(data_directory / "train/0.xml", format_voc_xml([("blue", box)], stored.size).encode())
    # Only a quarter turn shows in the declared size.
    settings = {"exif": "stored"} if drawn_on == "stored" and orientation < 5 else {}
    assert extract_scenes(prepare_dataset(data_directory, **settings))[0] == ("train", objects)


def test_annotation_paths_are_not_opened(data_directory, tmp_path):
    write_detection_scenes(data_directory, *COCO)
    write_file(tmp_path / "secret.png", encode_image(create_scene(50)[0]))
    coco = create_coco_json(SCENE_IDS["train"])
    coco["images"][0]["file_name"], coco["images"][1]["file_name"] = (
        str(tmp_path / "secret.png"),
        "../../secret.png",
    )
    write_file(data_directory / COCO[1].format(s="train"), json.dumps(coco).encode())
    assert set(extract_scenes(dataset := prepare_dataset(data_directory))) == set(range(2, 20))
    assert "Could not find 2 images" in dataset.summary.repairs[0]


@pytest.mark.parametrize(
    ("layout", "content", "cause"),
    [
        (VOC, '<!DOCTYPE a [<!ENTITY e "red">]>' + format_voc_xml([("&e;", (1, 1, 9, 9))]), "entities"),
        (VOC, format_voc_xml([("red", (1, "nan", 9, 9))]), "not a number"),
        (VOC, "<annotation>", "not valid XML"),
        (YOLO, "3 0.5 0.5 0.1 0.1", "line 1: class 3 is not one of the 3"),
        (YOLO, "\n0 50 40 10 10", "line 2: .* not pixels"),
        (YOLO, "0 0.5 0.5", "a box needs"),
    ],
)
def test_invalid_annotation_files_are_reported_up_to_limit(data_directory, layout, content, cause):
    write_detection_scenes(data_directory, *layout)
    write_file(data_directory / layout[1].format(s="train", n=0), content.encode())
    assert set(extract_scenes(dataset := prepare_dataset(data_directory))) == set(range(1, 20))
    assert re.search(rf"0\.(xml|txt) \(.*{cause}", dataset.summary.repairs[0])
    for n in range(6):
        write_file(data_directory / layout[1].format(s="train", n=n), content.encode())
    with pytest.raises(DataError, match=f"too many.*{cause}"):
        prepare_dataset(data_directory)


def test_yolo_unlabeled_image_is_background_only_in_labeled_directory(data_directory):
    write_detection_scenes(data_directory, *YOLO)
    for path in [data_directory / "train/labels/0.txt", *(data_directory / "test/labels").iterdir()]:
        path.unlink()
    objects_by_image = extract_scenes(prepare_dataset(data_directory))
    assert objects_by_image[0][1] == [] and set(objects_by_image) == set(range(16))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"annotations": [{"bbox": [1, 2', "not valid JSON"),
        ('{"annotations": [{"bbox": [1, 2, 3, 4]}]}', "the key 'categories' is missing"),
        ('{"bbox": ' + "[" * 100_000, "not valid JSON"),
        (json.dumps(create_coco_json(range(3), (1, 1, 2))), "share the id 1"),
        (json.dumps(create_coco_json(range(3))).replace('"blue"', "null"), "has no name"),
    ],
    ids=["truncated", "no categories", "nested", "duplicate ids", "null name"],
)
def test_invalid_coco_file_raises(data_directory, content, cause):
    write_file(
        write_detection_scenes(data_directory, *COCO) / "train/_annotations.coco.json", content.encode()
    )
    with pytest.raises(DataError, match=f"train/_annotations.coco.json.*{cause}"):
        prepare_dataset(data_directory)


def test_ambiguous_annotation_image_raises(data_directory):
    write_file(
        write_detection_scenes(data_directory, *VOC) / "train/0.jpg", encode_image(create_scene(1)[0], "JPEG")
    )
    with pytest.raises(DataError, match=r"0\.xml could mean"):
        prepare_dataset(data_directory)
