"""Generates scenes of real handwritten digits on cluttered canvases, with each digit's box and mask.

The digits are the UCI optical recognition set by E. Alpaydin and C. Kaynak, as scikit-learn ships it.
"""

import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from nasmith.data.arrays import Booleans, Indices, Pixels

CLASS_NAMES = [str(digit) for digit in range(10)]
SPLIT_SIZES = {"train": 4000, "val": 1000, "test": 1000}
IMAGE_SIZE = 32

_SPLIT_RANGES = {"train": (0.0, 0.6), "val": (0.6, 0.8), "test": (0.8, 1.0)}
_FRAGMENT_COUNT = 4


class Scene(NamedTuple):
    image: Pixels
    label: int
    mask: Booleans
    glyph_index: int
    """The digit's row in scikit-learn's dataset."""

    @property
    def box(self) -> tuple[int, int, int, int]:
        """The mask's bounding box: left, top, right and bottom. The last two are exclusive."""
        rows, columns = np.nonzero(self.mask)
        return int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1


def generate_scenes(split: str, count: int, seed: int = 0) -> Iterator[Scene]:
    """Yield `count` scenes of `split`, cycling through the classes. No two splits share a source digit."""
    glyphs, labels = _load_glyphs()
    start, stop = _SPLIT_RANGES[split]
    class_rows = [np.flatnonzero(labels == label) for label in range(10)]
    pools = [rows[round(start * len(rows)) : round(stop * len(rows))] for rows in class_rows]
    clutter = np.concatenate(pools)
    rng = np.random.default_rng([seed, list(_SPLIT_RANGES).index(split)])
    for index in range(count):
        label = index % 10
        glyph_index = int(pools[label][index // 10 % len(pools[label])])
        canvas = Image.fromarray(rng.integers(0, 100, (3, 3, 3), np.uint8))
        canvas = canvas.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR)
        for row in clutter[rng.integers(len(clutter), size=_FRAGMENT_COUNT)]:
            _draw_fragment(canvas, glyphs[row], rng)
        alpha = _transform_glyph(glyphs[glyph_index], rng)
        canvas.paste(tuple(rng.integers(150, 256, 3).tolist()), mask=alpha)
        noisy = np.asarray(canvas) + rng.integers(-12, 13, (IMAGE_SIZE, IMAGE_SIZE, 3), np.int16)
        yield Scene(noisy.clip(0, 255).astype(np.uint8), label, np.asarray(alpha) >= 128, glyph_index)


def write_class_directories(path: Path, count: int, seed: int = 0) -> None:
    """Write `count` scenes in total under `path`, as PNG files in one directory per class."""
    for index, scene in enumerate(generate_scenes("train", count, seed)):
        directory = path / CLASS_NAMES[scene.label]
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(scene.image).save(directory / f"{index:05}.png")


@cache
def _load_glyphs() -> tuple[list[Image.Image], Indices]:
    # This import takes a second, and other datasets do not need it.
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = map(Image.fromarray, (digits.images * (255 / 16)).astype(np.uint8))
    return [image.resize((24, 24), Image.Resampling.BICUBIC) for image in images], digits.target


def _transform_glyph(glyph: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Return a canvas-sized alpha mask of `glyph` at a random size, rotation and position."""
    size, angle = rng.uniform(17, 25), rng.uniform(-0.25, 0.25)
    x, y = rng.uniform(size / 2, IMAGE_SIZE - size / 2, 2)
    cos, sin = math.cos(angle) * glyph.width / size, math.sin(angle) * glyph.width / size
    center = glyph.width / 2
    inverse = (cos, sin, center - cos * x - sin * y, -sin, cos, center + sin * x - cos * y)
    return glyph.transform((IMAGE_SIZE,) * 2, Image.Transform.AFFINE, inverse, Image.Resampling.BILINEAR)


def _draw_fragment(canvas: Image.Image, glyph: Image.Image, rng: np.random.Generator) -> None:
    """Draw a crop of `glyph` on `canvas` as a distractor, which local features cannot tell from a digit."""
    low, high = (4, 0, -3, -3, 90, 90, 90), (14, 18, 28, 28, 220, 220, 220)
    left, top, x, y, *color = rng.integers(low, high).tolist()
    canvas.paste(tuple(color), (x, y), glyph.crop((left, top, left + 7, top + 7)))
