"""Generates in-memory datasets whose labels do or do not change under a horizontal flip.

Class names are numbers, so that only the pixels, boxes and masks carry information.
"""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont, ImageOps

from nasmith.data.arrays import Pixels
from nasmith.data.boxes import Boxes
from nasmith.data.dataset import Dataset, Split
from nasmith.schemas.data import DataSummary, SplitSummary

Shape = Callable[[Generator], Image.Image]
"""Draws one object as an opacity image."""
Background = Callable[[Generator, int], Image.Image]
"""Draws a square RGB image of the given size."""

_FONTS = ("DejaVuSans", "DejaVuSans-Bold", "DejaVuSerif", "DejaVuSansMono", "STIXGeneral")


def draw_arrow(rng: Generator) -> Image.Image:
    """Draw a filled arrow that points right, with random proportions."""
    neck, shaft, head = rng.uniform((28, 4, 16), (42, 9, 26))
    upper = [(0.0, -shaft), (neck, -shaft), (neck, -head), (63.0, 0.0)]
    image = Image.new("L", (64, 64))
    ImageDraw.Draw(image).polygon(
        [(x, 32 + y) for x, y in upper] + [(x, 32 - y) for x, y in upper[::-1]], 255
    )
    return image


def draw_line_arrow(rng: Generator) -> Image.Image:
    """Draw an arrow of three strokes that points right."""
    neck, head, width = rng.integers((36, 12, 3), (48, 20, 8)).tolist()
    image = Image.new("L", (64, 64))
    for start in ((0, 32), (neck, 32 - head), (neck, 32 + head)):
        ImageDraw.Draw(image).line([start, (61, 32)], 255, width)
    return image


def mirror_shape(shape: Shape) -> Shape:
    return lambda rng: ImageOps.mirror(shape(rng))


def rotate_shape(shape: Shape, degrees: float) -> Shape:
    return lambda rng: shape(rng).rotate(degrees, Image.Resampling.BILINEAR)


def randomize_direction(shape: Shape) -> Shape:
    return lambda rng: ImageOps.mirror(shape(rng)) if rng.random() < 0.5 else shape(rng)


def create_sign(shape: Shape) -> Shape:
    """Return a disc with `shape` cut out of it."""

    def draw_sign(rng: Generator) -> Image.Image:
        image = Image.new("L", (96, 96))
        ImageDraw.Draw(image).ellipse((0, 0, 95, 95), 255)
        image.paste(0, (16, 16), shape(rng).resize((64, 64)))
        return image

    return draw_sign


@cache
def _render_text(text: str, font_name: str) -> Image.Image:
    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", f"{font_name}.ttf"), 48)
    image = Image.new("L", (64 * len(text), 96))
    ImageDraw.Draw(image).text((8, 8), text, 255, font)
    return ImageOps.pad(image.crop(image.getbbox()), (96, 96))


def create_text(text: str) -> Shape:
    return lambda rng: _render_text(text, _FONTS[rng.integers(len(_FONTS))])


def create_polygons(count: int) -> list[Shape]:
    """Return `count` distinct polygons, each drawn facing either way."""

    def create_polygon(index: int) -> Shape:
        angles = np.linspace(0, 2 * np.pi, 5 + index % 6, endpoint=False)
        radii = np.random.default_rng(index).uniform(10, 32, len(angles))
        image = Image.new("L", (64, 64))
        points = 32 + radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)
        ImageDraw.Draw(image).polygon(points.ravel().tolist(), 255)
        return randomize_direction(lambda _: image)

    return [create_polygon(index) for index in range(count)]


def draw_noise(rng: Generator, size: int) -> Image.Image:
    """Draw smooth random colors with pixel noise."""
    colors = Image.fromarray(rng.integers(0, 256, (3, 3, 3), np.uint8)).resize((size, size))
    noise = rng.integers(-15, 16, (size, size, 3))
    return Image.fromarray((np.asarray(colors) + noise).clip(0, 255).astype(np.uint8))


def draw_clutter(rng: Generator, size: int) -> Image.Image:
    """Draw random lines and ellipses over noise."""
    image = draw_noise(rng, size)
    canvas = ImageDraw.Draw(image)
    for _ in range(3):
        x, y, *color = rng.integers(0, (size, size, 256, 256, 256)).tolist()
        canvas.ellipse((x, y, x + size // 6, y + size // 6), tuple(color))
        canvas.line(rng.integers(0, size, 4).tolist(), tuple(color[::-1]), 1 + size // 64)
    return image


def assemble_dataset(task: str, class_count: int, train: Split) -> Dataset:
    """Return a dataset that has only a training split."""
    summary = DataSummary(
        task=task,
        format="generated",
        classes=[str(label) for label in range(class_count)],
        splits={"train": SplitSummary(images=len(train), per_class=[])},
        repairs=[],
        size=train.images.shape[1:3],
        fingerprint="",
    )
    return Dataset(summary, {"train": train}, (0.5, 0.5, 0.5), (0.25, 0.25, 0.25))


def generate_dataset(
    task: str,
    shapes: Sequence[Shape],
    count_per_class: int,
    *,
    background: Background = draw_noise,
    size: int = 64,
    scales: tuple[float, float] = (0.35, 0.7),
    x_ranges: Sequence[tuple[float, float]] = (),
    seed: int = 0,
) -> Dataset:
    """Return a dataset with a class for each of `shapes`, at random positions, sizes, angles and colors.

    An image has one object for classification, and otherwise two. `scales` bounds an object's size as a
    fraction of `size`. `x_ranges` bounds the normalized horizontal position in the first classes.
    """
    rng, objects_per_image = np.random.default_rng(seed), 1 if task == "classification" else 2
    labels = rng.permutation(np.repeat(np.arange(len(shapes)), count_per_class))
    images: list[Pixels] = []
    masks, box_coordinates = [], []
    for image_labels in labels.reshape(-1, objects_per_image).tolist():
        image, mask = background(rng, size), Image.new("L", (size, size), len(shapes))
        for label in image_labels:
            extent = round(size * rng.uniform(*scales))
            opacity = shapes[label](rng).rotate(rng.uniform(-12, 12), Image.Resampling.BILINEAR)
            opacity = opacity.resize((extent, extent))
            x_range = x_ranges[label] if label < len(x_ranges) else (0, 1)
            x, y = (round((size - extent) * rng.uniform(*bounds)) for bounds in (x_range, (0, 1)))
            covered = np.asarray(image)[y : y + extent, x : x + extent].mean((0, 1))
            color = (covered + rng.uniform(70, 186, 3)) % 256
            image.paste(tuple(color.astype(int).tolist()), (x, y), opacity)
            mask.paste(label, (x, y), opacity.point(lambda value: 255 * (value > 127)))
            box_coordinates.append((x, y, x + extent, y + extent))
        images.append(np.asarray(image))
        masks.append(np.asarray(mask))
    starts = np.arange(0, len(labels) + 1, objects_per_image)
    boxes = Boxes(
        starts, np.divide(box_coordinates, size).astype(np.float32), labels, np.zeros(len(labels), bool)
    )
    train = Split(np.stack(images), labels[::objects_per_image].copy(), boxes, np.stack(masks))
    return assemble_dataset(task, len(shapes) + (task == "segmentation"), train)
