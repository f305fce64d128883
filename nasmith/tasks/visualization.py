"""Draws boxes and masks on images."""

import colorsys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from nasmith.errors import NasmithError

_HUE_STEP = 0.618
"""The inverse of the golden ratio, which gives consecutive classes distant hues."""
MAX_LEGEND_ROWS = 16


def _get_color(label: int) -> tuple[int, ...]:
    """Return the RGB color of the class `label`. Classes with similar hues differ in saturation and value."""
    saturation, value = ((0.65, 1), (0.95, 0.8), (0.35, 0.95))[label // 5 % 3]
    return tuple(round(255 * x) for x in colorsys.hsv_to_rgb(label * _HUE_STEP % 1, saturation, value))


PALETTE = [channel for label in range(256) for channel in _get_color(label)]


def create_palette_image(labels: Any) -> Image.Image:
    """Convert `labels`, a uint8 array of class indices, to an image with a color for each class."""
    mask = Image.fromarray(labels)
    mask.putpalette(PALETTE)
    return mask


def draw_boxes(image: Image.Image, boxes: Sequence[Mapping[str, Any]], classes: Sequence[str]) -> Image.Image:
    """Draw `boxes` on `image` in place, the first on top, and return it. `classes` determines the colors."""
    line_width = max(1, round(max(image.size) / 350))
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(max(10, 6 * line_width))
    for box in reversed(boxes):
        color = _get_color(classes.index(box["class"]))
        draw.rectangle(box["box"], outline=color, width=line_width)
        caption = _truncate_name(box["class"]) + (f" {box['score']:.0%}" if "score" in box else "")
        _, _, width, height = draw.textbbox((0, 0), caption, font)
        left, top = max(0, min(box["box"][0], image.width - width - 2)), max(0, box["box"][1] - height - 1)
        draw.rectangle((left, top, left + width + 2, top + height + 1), fill=color)
        draw.text((left + 1, top), caption, "black" if color[0] + 2 * color[1] > 300 else "white", font)
    return image


def draw_mask(image: Image.Image, mask: Image.Image, classes: Sequence[str], names: list[str]) -> Image.Image:
    """Return `image` blended with `mask`, next to a legend of `names`, which are a subset of `classes`."""
    legend = names[:MAX_LEGEND_ROWS]
    row_height = max(12, min(image.height // len(legend), image.height // 20))
    font = ImageFont.load_default(0.85 * row_height)
    margin = 2 * row_height + round(max(font.getlength(_truncate_name(name)) for name in legend))
    canvas = Image.new("RGB", (image.width + margin, max(image.height, row_height * len(legend))), "white")
    canvas.paste(Image.blend(image, mask.convert("RGB"), 0.55))
    draw, left = ImageDraw.Draw(canvas), image.width + row_height // 3
    for index, name in enumerate(legend):
        top, color = index * row_height, _get_color(classes.index(name))
        draw.rectangle((left, top + 1, left + row_height - 3, top + row_height - 2), fill=color)
        draw.text((left + row_height + 1, top), _truncate_name(name), "black", font)
    return canvas


def _truncate_name(name: str) -> str:
    return " ".join(name.split())[:40]


def save_with_unique_name(image: Image.Image, directory: Path, name: str) -> Path:
    """Save `image` as `name` in `directory`, with a numeric suffix if that exists, and return its path."""
    path, copy_number = directory / name, 1
    while path.exists():
        path = path.with_stem(f"{Path(name).stem}-{(copy_number := copy_number + 1)}")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        image.save(path, quality=92)
    except OSError as error:
        raise NasmithError(f"cannot write to {directory}: {error.strerror or error}") from error
    return path
