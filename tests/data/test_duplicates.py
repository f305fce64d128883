"""Near-duplicates stay out of the held-out splits, and distinct images stay in."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from tests.data.samples import create_noise_image, encode_image, get_split_sizes, prepare_dataset, write_file

SIZE = 64
TASKS = ["classification", "detection", "segmentation"]


def create_photo(seed):
    return create_noise_image(seed, (6, 6, 3)).resize((SIZE, SIZE), Image.Resampling.BICUBIC)


def add_sensor_noise(image, seed):
    offsets = np.random.default_rng(seed).integers(-2, 3, (SIZE, SIZE, 3))
    return Image.fromarray((np.asarray(image) + offsets).clip(0, 255).astype(np.uint8))


def write_sample(root, task, name, image, box, label=0, split=""):
    """Draw a red `box` (left, top, right, bottom) on `image`, and write it with labels for `task`."""
    image, mask = image.copy(), Image.new("L", image.size)
    if box:
        ImageDraw.Draw(image).rectangle(box, "red")
        ImageDraw.Draw(mask).rectangle(box, 1)
    directory = str(label) if task == "classification" else "images"
    write_file(root / split / directory / f"{name}.png", encode_image(image))
    if task == "segmentation":
        write_file(root / split / "masks" / f"{name}.png", encode_image(mask))
    elif task == "detection":
        left, top, right, bottom = np.divide(box, SIZE)
        row = f"0 {(left + right) / 2} {(top + bottom) / 2} {right - left} {bottom - top}"
        write_file(root / split / "labels" / f"{name}.txt", row.encode())
        write_file(root / "classes.txt", b"object\n")


def get_photo_seeds(dataset, photo_count):
    """For each split, the seeds of the `create_photo` images that are nearest to its images."""
    photos = np.array([create_photo(seed).resize(dataset.summary.size) for seed in range(photo_count)], int)
    return [
        {int(abs(photos - image).sum((1, 2, 3)).argmin()) for image in split.images}
        for split in dataset.splits.values()
    ]


def get_duplicate_counts(summary):
    return [split.duplicates for split in summary.splits.values()]


def write_photos(directory, seeds, image_format="PNG"):
    for seed in seeds:
        write_file(
            directory / str(seed % 2) / f"{seed}.{image_format}",
            encode_image(create_photo(seed), image_format),
        )


def test_lossless_copies_share_a_split(data_directory):
    for seed in range(30):
        for image_format in ("PNG", "BMP", "TIFF"):
            write_file(
                data_directory / str(seed % 3) / f"{seed}.{image_format}",
                encode_image(create_noise_image(seed), image_format),
            )
    splits = prepare_dataset(data_directory).splits.values()
    assert [len({image.tobytes() for image in split.images}) for split in splits] == [24, 3, 3]


@pytest.mark.parametrize("size", [8, 64])
def test_lossy_and_resized_copies_share_a_split(data_directory, size):
    for seed in range(20):
        photo = create_photo(seed)
        write_file(data_directory / str(seed % 2) / f"{seed}.jpg", encode_image(photo, "JPEG", quality=40))
        for width in (40, 64, 150):
            write_file(
                data_directory / str(seed % 2) / f"{seed}-{width}.png",
                encode_image(photo.resize((width, width * 3 // 4))),
            )
    dataset = prepare_dataset(data_directory, size=size)
    assert list(map(len, get_photo_seeds(dataset, 20))) == [16, 2, 2]
    assert get_split_sizes(dataset.summary) == [64, 8, 8]


@pytest.mark.parametrize("task", TASKS)
def test_video_frames_share_a_split(data_directory, task):
    for clip in range(8):
        for frame in range(5):
            box = (10 + frame, 20, 30 + frame, 40)
            write_sample(data_directory, task, f"{clip}-{frame}", create_photo(clip), box, clip % 2)
    dataset = prepare_dataset(data_directory)
    assert sum(map(len, get_photo_seeds(dataset, 8))) == 8
    assert (dataset.summary.task, sum(get_split_sizes(dataset.summary))) == (task, 40)


def test_bursts_longer_than_neighbor_list_join_their_clip(data_directory):
    for clip in range(6):
        for frame in range(24):
            box, image = (10 + frame // 12, 20, 30, 40), add_sensor_noise(create_photo(clip), frame)
            write_sample(data_directory, "classification", f"{clip}-{frame}", image, box, clip % 2)
    assert get_split_sizes(prepare_dataset(data_directory).summary) == [48, 48, 48]


@pytest.mark.parametrize("task", TASKS)
def test_duplicates_are_excluded_from_given_splits(data_directory, task):
    seeds = {"train": range(8), "val": [0, 8, 9, 10], "test": [1, 8, 11, 12, 13]}
    for offset, (split, split_seeds) in enumerate(seeds.items()):
        for seed in split_seeds:
            write_sample(
                data_directory, task, seed, create_photo(seed), (10 + offset, 20, 30, 40), seed % 2, split
            )
    dataset = prepare_dataset(data_directory)
    assert get_photo_seeds(dataset, 14) == [set(range(8)), {8, 9, 10}, {11, 12, 13}]
    assert get_duplicate_counts(dataset.summary) == [0, 1, 2]
    assert dataset.summary.repairs[0].startswith("Left 1 image out of the val split for duplicating training")
    assert dataset.summary.repairs[1].startswith("Left 2 images out of the test split")


@pytest.mark.parametrize(("image_format", "extra_seeds"), [("PNG", []), ("JPEG", [20])])
def test_fully_duplicated_test_split_is_recut(data_directory, image_format, extra_seeds):
    write_photos(data_directory / "train", range(20))
    write_photos(data_directory / "test", [*range(20), *extra_seeds], image_format)
    dataset = prepare_dataset(data_directory)
    assert get_split_sizes(dataset.summary) == [16 + len(extra_seeds), 2, 2]
    assert sum(map(len, get_photo_seeds(dataset, 21))) == 20 + len(extra_seeds)
    assert get_duplicate_counts(dataset.summary) == [0, 0, 20]
    assert "from the training data into the test split" in dataset.summary.repairs[1]


def test_depleted_test_class_is_refilled(data_directory):
    write_photos(data_directory / "train", range(20))
    write_photos(data_directory / "test", [0, 2, 21, 23, 25])
    test = prepare_dataset(data_directory).summary.splits["test"]
    assert (test.per_class, test.duplicates) == ([1, 3], 2)


@pytest.mark.parametrize("task", TASKS)
def test_fixed_camera_images_with_different_defects_are_distinct(data_directory, task):
    """There are five products, so no product's images dominate a class."""
    for index in range(120):
        left, top = 5 * (index % 11), 5 * (index // 11)
        is_good = task == "classification" and index % 2 == 0
        box = None if is_good else (left, top, left + 2, top + 2)
        image, split = add_sensor_noise(create_photo(index % 5), index), "test" if index >= 90 else "train"
        write_sample(data_directory, task, index, image, box, int(is_good), split)
    summary = prepare_dataset(data_directory).summary
    assert (summary.splits["test"].images, sum(get_split_sizes(summary))) == (30, 120)


def test_class_of_similar_images_stays_in_every_split(data_directory):
    for index in range(80):
        image = add_sensor_noise(create_photo(index % 2 and index), index)
        split = "test" if index >= 60 else "train"
        write_sample(data_directory, "classification", index, image, None, index % 2, split)
    summary = prepare_dataset(data_directory).summary
    assert [split.per_class for split in summary.splits.values()] == [[27, 27], [3, 3], [10, 10]]
    assert "Kept 13 held-out images similar to training images" in summary.repairs[0]


def test_long_video_is_split_into_segments_with_gaps(data_directory):
    panorama = create_noise_image(0, (6, 36, 3)).resize((SIZE * 6, SIZE), Image.Resampling.BICUBIC)
    for index in range(200):
        frame = panorama.crop((index, 0, index + SIZE, SIZE))
        frame.putpixel((0, 0), (index, 0, 0))
        write_sample(data_directory, "detection", index, frame, (20, 20, 30, 30))
    dataset = prepare_dataset(data_directory)
    train, val, test = (split.images[:, 0, 0, 0].astype(int) for split in dataset.splits.values())
    assert min(len(val), len(test)) >= 10
    assert abs(train[:, None] - np.concatenate([val, test])).min() > 1
    assert sum(get_split_sizes(dataset.summary)) + sum(get_duplicate_counts(dataset.summary)) == 200


def test_glyphs_on_plain_background_are_distinct(data_directory):
    for index in range(200):
        image, direction = Image.new("L", (32, 32), 255), 1 - 2 * (index % 2)
        x, y = 11 + index // 2 % 10, 11 + index // 20
        ImageDraw.Draw(image).polygon([(x + 8 * direction, y), (x, y - 6), (x, y + 6)], 0)
        write_file(
            data_directory / ("train" if index % 3 else "test") / str(index % 2) / f"{index}.png",
            encode_image(image),
        )
    summary = prepare_dataset(data_directory).summary
    assert (get_split_sizes(summary), summary.repairs) == ([119, 14, 67], [])
