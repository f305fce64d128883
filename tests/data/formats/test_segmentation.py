import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from nasmith.errors import DataError
from tests.data.samples import encode_image, prepare_dataset, write_file
from tests.support.scenes import (
    CLASS_NAMES,
    SCENE_IDS,
    create_mask,
    create_scene,
    write_detection_scenes,
    write_segmentation_scenes,
)

CLASSES = ["background", *CLASS_NAMES]
PALETTE = [(0, 0, 0), (250, 250, 0), (0, 0, 128), (128, 128, 128)]


def create_palette_image(mask, colors=PALETTE):
    image = Image.fromarray(mask)
    image.putpalette([value for color in colors for value in color] + [224] * 3 * (256 - len(colors)))
    return image


def assert_masks_equal(dataset, expected=create_mask):
    for name, split in dataset.splits.items():
        image_ids = [int(image[0, 0, 0]) - 100 for image in split.images]
        assert sorted(image_ids) == list(SCENE_IDS[name])
        np.testing.assert_array_equal(split.masks, [expected(n) for n in image_ids])


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("{s}/{n}.png", "{s}annot/{n}.png"),
        ("Images/{s}/{n}.PNG", "Annotations/{s}/{n}.png"),
        ("set/img_dir/{s}/{n}.png", "set/ann_dir/{s}/{n}.png"),
        ("{s}/{n}.png", "{s}/{n}_mask.png"),
        ("{s}/{n}.png", "{s}_labels/{n}_L.png"),
        ("{s}_images/image_{n}.png", "{s}_masks/mask_{n}.png"),
        ("leftImg8bit/{s}/a/a_{n}_leftImg8bit.png", "gtFine/{s}/a/a_{n}_gtFine_labelIds.png"),
        ("{s}/images/{n}.png", "{s}/masks/{n}.png.png"),
    ],
)
def test_all_layouts_yield_same_masks(data_directory, images, masks):
    dataset = prepare_dataset(write_segmentation_scenes(data_directory, images, masks))
    assert (dataset.summary.task, dataset.summary.classes) == ("segmentation", list("0123"))
    assert not dataset.summary.repairs
    assert_masks_equal(dataset)


@pytest.mark.parametrize(
    "save",
    [
        create_palette_image,
        lambda mask: Image.fromarray(mask).convert("RGB"),
        lambda mask: Image.fromarray(mask).convert("RGBA"),
        lambda mask: Image.fromarray(mask.astype(np.uint16)),
        lambda mask: Image.fromarray(mask * 85),
        lambda mask: Image.fromarray(mask.repeat(2, 0).repeat(2, 1)),
    ],
    ids=["palette", "rgb", "rgba", "16 bits", "scaled", "larger"],
)
def test_all_mask_encodings_yield_same_classes(data_directory, save):
    write_file(
        write_segmentation_scenes(data_directory, save=save) / "classes.txt", "\n".join(CLASSES).encode()
    )
    dataset = prepare_dataset(data_directory)
    assert dataset.summary.classes == CLASSES
    assert_masks_equal(dataset)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Classes.TXT", "\ufeffbackground\r\n\r\nblue\r\ngreen \r\nred"),
        ("classes.txt", "1: blue\n2: green\n3: red\n"),
        ("classes.txt", "background, blue, green, red"),
        ("labels.txt", "__ignore__\nbackground\nblue\ngreen\nred\n"),
        ("class_names.txt", "0 background\n1 blue\n2 green\n3 red"),
        ("_classes.csv", "Pixel Value; Class\n0; background\n1; blue\n2; green\n3; red\n;\n"),
        ("labelmap.txt", "# label:rgb::\nbackground:0,0,0::\nblue:1,2,3::\ngreen:4,5,6::\nred:7,8,9::"),
    ],
)
def test_all_class_list_formats_yield_same_classes(data_directory, name, text):
    write_file(write_segmentation_scenes(data_directory) / name, text.encode())
    dataset = prepare_dataset(data_directory)
    assert dataset.summary.classes == CLASSES
    assert_masks_equal(dataset)


def test_color_masks_are_named_by_class_list_or_color_code(data_directory):
    write_segmentation_scenes(data_directory, save=lambda mask: create_palette_image(mask).convert("RGB"))
    assert prepare_dataset(data_directory).summary.classes == ["#000000", "#808080", "#000080", "#fafa00"]
    rows = [f"{b}.0,{g},{r},checked,{name}" for name, (r, g, b) in zip(CLASSES, PALETTE, strict=True)]
    write_file(data_directory / "class_dict.csv", "\n".join(["B,G,R,note,Name", *rows]).encode())
    dataset = prepare_dataset(data_directory)
    assert dataset.summary.classes == CLASSES
    assert_masks_equal(dataset)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize("mode", ["L", "1", "RGB"])
def test_binary_masks_have_two_classes(data_directory, mode, suffix):
    write_segmentation_scenes(
        data_directory, masks="{s}/masks/{n}." + suffix, save=lambda m: Image.fromarray(m > 0).convert(mode)
    )
    dataset = prepare_dataset(data_directory)
    assert dataset.summary.classes == ["background", "foreground"]
    assert_masks_equal(dataset, lambda n: create_mask(n) > 0)


def add_border(mask):
    mask[:2] = 255
    return mask


def test_voc_ignores_borders_and_uses_segmentation_split_lists(data_directory):
    write_detection_scenes(data_directory, "JPEGImages/{n}.png", "Annotations/{n}.xml")
    write_segmentation_scenes(
        data_directory,
        "JPEGImages/{n}.png",
        "SegmentationClass/{n}.png",
        lambda m: create_palette_image(add_border(m)),
    )
    write_segmentation_scenes(
        data_directory,
        "JPEGImages/{n}.png",
        "SegmentationObject/{n}.png",
        lambda m: create_palette_image(m * 0),
    )
    write_file(data_directory / "ImageSets/Main/train.txt", "\n".join(map(str, range(20))).encode())
    for split, image_ids in SCENE_IDS.items():
        write_file(
            data_directory / f"ImageSets/Segmentation/{split}.txt", "\n".join(map(str, image_ids)).encode()
        )
    detection_summary = prepare_dataset(data_directory).summary
    assert detection_summary.task == "detection" and "data.task: segmentation" in detection_summary.notes[0]
    dataset = prepare_dataset(data_directory, task="segmentation")
    assert (dataset.summary.format, dataset.summary.classes) == ("voc", list("0123"))
    assert_masks_equal(dataset, lambda n: add_border(create_mask(n)))


def test_ignored_classes_follow_void_names_or_setting(data_directory):
    write_file(
        write_segmentation_scenes(data_directory) / "classes.txt", b"background\nblue\ngreen\nUnlabelled"
    )
    assert_masks_equal(prepare_dataset(data_directory), lambda n: np.array([0, 1, 2, 255])[create_mask(n)])
    assert_masks_equal(prepare_dataset(data_directory, ignore=[]))
    assert_masks_equal(
        prepare_dataset(data_directory, ignore=["Background", 2]),
        lambda n: np.array([255, 0, 255, 1])[create_mask(n)],
    )
    with pytest.raises(DataError, match="no class is named sky"):
        prepare_dataset(data_directory, ignore="sky")


@pytest.mark.parametrize("is_stored", [False, True])
def test_masks_follow_exif_orientation(data_directory, is_stored):
    write_segmentation_scenes(
        data_directory, save=lambda mask: Image.fromarray(np.rot90(mask) if is_stored else mask)
    )
    exif = Image.Exif()
    exif[274] = 6
    for path in data_directory.glob("*/images/*"):
        create_scene(int(path.stem))[0].rotate(90, expand=True).save(path, exif=exif)
    assert_masks_equal(prepare_dataset(data_directory))


def test_invalid_pairs_are_excluded_and_reported(data_directory):
    write_segmentation_scenes(data_directory)
    (data_directory / "train/masks/0.png").unlink()
    (data_directory / "train/images/1.png").unlink()
    write_file(data_directory / "train/masks/2.png", b"no")
    write_file(data_directory / "train/masks/3.png", encode_image(Image.new("L", (9, 50))))
    summary = prepare_dataset(data_directory).summary
    assert summary.splits["train"].images == 8
    for fragment in (
        "images/0.png",
        "masks/1.png",
        "masks/2.png (it is not an image",
        "masks/3.png (it is 9x50",
    ):
        assert fragment in " ".join(summary.repairs)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("classes.txt", b"blue\ngreen\nred", "has the value 3, which classes.txt does not name"),
        ("classes.txt", b"0 a\nb\n2 c", "give every line"),
        ("train/masks/0.bmp", encode_image(Image.new("L", (96, 64))), "are masks of train/images/0.png"),
        (
            "train/masks/0.png",
            encode_image(create_palette_image(create_mask(0), PALETTE[::-1])),
            "give the masks one palette",
        ),
    ],
)
def test_ambiguous_masks_raise(data_directory, name, content, cause):
    write_file(write_segmentation_scenes(data_directory, save=create_palette_image) / name, content)
    with pytest.raises(DataError, match=cause):
        prepare_dataset(data_directory)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 254), min_size=4, max_size=4, unique=True))
def test_mask_values_become_classes_in_ascending_order(tmp_path_factory, values):
    lookup_table = np.array(sorted(values), np.uint8)
    dataset = prepare_dataset(
        write_segmentation_scenes(
            tmp_path_factory.mktemp("any") / "d", save=lambda m: Image.fromarray(lookup_table[m])
        )
    )
    assert dataset.summary.classes == list(map(str, lookup_table))
    assert_masks_equal(dataset)


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("mode", ["L", "I;16"])
def test_stored_masks_are_transposed_for_every_orientation(data_directory, orientation, mode):
    inverse_transpose = Image.Transpose({2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}[orientation])
    write_segmentation_scenes(
        data_directory, save=lambda mask: Image.fromarray(mask).transpose(inverse_transpose).convert(mode)
    )
    exif = Image.Exif()
    exif[274] = orientation
    for path in data_directory.glob("*/images/*"):
        create_scene(int(path.stem))[0].transpose(inverse_transpose).save(path, exif=exif)
    assert_masks_equal(prepare_dataset(data_directory, exif="stored"))
