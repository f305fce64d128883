"""Reads the pixel values of a mask file, which are indices, gray levels or packed colors."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from nasmith.data.files import DataFile
from nasmith.data.formats.class_lists import COLOR_FLAG
from nasmith.data.images import BrokenImageError, open_image, read_image_bytes, translate_decoder_errors

MaskPixels = NDArray[np.int32]

MAX_VALUE_COUNT = 1024
_MARGIN, _MIN_BINARY_FRACTION = 32, 0.8
"""A mask with soft edges is binary if this fraction of its pixels is within the margin of 0 or 255."""


class MaskInfo(NamedTuple):
    size: tuple[int, int]
    """(width, height)."""
    values: list[int]
    """The distinct pixel values, in ascending order."""
    is_blurred: bool
    """Whether the mask is binary, but was saved as JPEG or with soft edges."""
    palette: dict[int, tuple[int, ...]]
    """The RGB color of each palette index that occurs."""


def inspect_mask(file: DataFile) -> MaskInfo:
    """Decode the mask in `file` and summarize it. Raises an image error if it is not usable as a mask."""
    with translate_decoder_errors():
        image = open_image(read_image_bytes(file))
        pixels = _get_pixel_values(image)
        if pixels.dtype == np.uint8:
            counts = np.array(Image.fromarray(pixels).histogram())
            values = np.flatnonzero(counts).tolist()
            dark, gray, bright = np.split(counts, [_MARGIN, -_MARGIN])
            is_soft = image.format == "JPEG" or (image.mode != "P" and np.count_nonzero(gray) > _MARGIN)
            is_binary = dark.sum() + bright.sum() >= _MIN_BINARY_FRACTION * pixels.size
            if is_soft and is_binary and (bright.any() or values == [0]):
                return MaskInfo(image.size, [0, 255] if counts[128:].any() else [0], True, {})
        else:
            # Masks consist of long runs, so sorting only the first pixel of each run is much faster.
            flat = pixels.ravel()
            values = np.unique(flat[np.flatnonzero(np.diff(flat, prepend=flat[0] - 1))]).tolist()
        if image.format == "JPEG":
            raise BrokenImageError("JPEG compression has altered its values; save masks as PNG")
        if len(values) > MAX_VALUE_COUNT:
            raise BrokenImageError(
                f"it has {len(values):,} distinct values, so it was smoothed or is not a mask"
            )
        palette = image.getpalette() or [] if image.mode in ("P", "PA") else []
        colors = {index: tuple(palette[3 * index : 3 * index + 3]) for index in values if palette}
        return MaskInfo(image.size, values, False, colors)


def read_mask(
    file: DataFile, size: tuple[int, int], orientation: int = 1, binarize: bool = False
) -> MaskPixels:
    """Return the pixel values of `file` in the EXIF `orientation`, resized to `size` as (height, width).

    If `binarize` is true, the values are thresholded to 0 and 255.
    """
    mask = Image.fromarray(_get_pixel_values(open_image(read_image_bytes(file))))
    mask.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(mask, in_place=True)
    pixels = np.asarray(mask.resize(size[::-1], Image.Resampling.NEAREST), np.int32)
    return np.where(pixels >= 128, 255, 0) if binarize else pixels


def _get_pixel_values(image: Image.Image) -> NDArray[np.uint8] | MaskPixels:
    """Return one value for each pixel of `image`. For a palette image, these are indices and not colors."""
    if image.mode == "1" or image.format == "JPEG":
        return np.asarray(image.convert("L"))
    if image.mode in ("RGBA", "LA") and all(np.ptp(np.asarray(band)) == 0 for band in image.split()[:-1]):
        alpha = np.asarray(image.getchannel("A"))
        if np.ptp(alpha) or not alpha.any():  # The mask was painted on a transparent layer.
            return alpha
    if image.mode in ("L", "P", "LA", "PA"):
        return np.asarray(image.getchannel(0))
    if image.mode.startswith(("I", "F")):
        pixels = np.asarray(image).astype(np.int32)
        return np.where((pixels < 0) | (pixels == 65535), 255, pixels).astype(np.int32)
    red, green, blue = map(np.asarray, image.convert("RGB").split())
    if (is_gray := (red == green) & (green == blue)).all():
        return red
    packed = COLOR_FLAG + (red.astype(np.int32) << 16) + (green.astype(np.int32) << 8) + blue
    return np.where(is_gray, red, packed).astype(np.int32)
