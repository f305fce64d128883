"""Decodes image files in all common formats to upright 8-bit RGB."""

import io
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum
from functools import partial
from statistics import median_low, mode
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from nasmith.data.arrays import Floats, Indices, Pixels, Size
from nasmith.data.boxes import round_input_size
from nasmith.data.duplicates.signatures import THUMBNAIL_SIZE
from nasmith.data.files import DataFile
from nasmith.data.source import EncodedImage

_MAX_PIXELS = 120_000_000
MAX_FILE_BYTES = 2**29
_MAX_NATIVE_SIZE = 64
"""Images up to this height and width are not resized by default."""
_DEFAULT_SIZE = 128

# Pillow's other decoders are rarely needed, and its EPS decoder runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
_JPEG_MAGIC = b"\xff\xd8"
_MIN_DRAFT_SIZE = 2 * THUMBNAIL_SIZE
"""A JPEG that is decoded at a lower resolution than this has too little detail for its thumbnail."""
_TOO_MANY_PIXELS = f"it has more than the limit of {_MAX_PIXELS:,} pixels"


class BrokenImageError(Exception):
    """An image cannot be used. The message gives the reason, without the file name."""


class ImageRepair(Enum):
    """A change made to an image while decoding. The value is the template of its message."""

    WRONG_SUFFIX = "Read {} by content, since the suffix names another format"
    ROTATED = "Turned {} upright by EXIF orientation"
    CMYK = "Converted {} from CMYK to RGB"
    TRANSPARENT = "Put {} with transparency on white"
    HIGH_BIT_DEPTH = "Scaled {} of more than 8 bits to 8"


class DecodedImage(NamedTuple):
    pixels: bytes
    repairs: list[ImageRepair]
    peak: float
    """The largest pixel value if the image has more than 8 bits per channel, and otherwise 0."""
    thumbnail: bytes
    """RGB pixels for the image's signature, taken before it is resized to the input size."""


class ImageGeometry(NamedTuple):
    """An image's size as stored, and its EXIF orientation."""

    width: int
    height: int
    orientation: int = 1

    @property
    def upright_size(self) -> tuple[int, int]:
        """The width and height after applying `orientation`."""
        return (self.height, self.width) if self.orientation >= 5 else (self.width, self.height)


def read_geometry(file: DataFile) -> ImageGeometry:
    return parse_geometry(read_image_bytes(file))


def parse_geometry(data: bytes) -> ImageGeometry:
    with translate_decoder_errors():
        image = open_image(data)
        return ImageGeometry(*image.size, _get_orientation(image))


def create_file_reader(files: Sequence[DataFile]) -> Callable[[Indices], Generator[EncodedImage, None, None]]:
    """Return a `Source.read` function for the image `files`."""
    return lambda indices: (
        EncodedImage(partial(read_image_bytes, files[i]), files[i].size, files[i].suffix)
        for i in indices.tolist()
    )


def read_image_bytes(file: DataFile) -> bytes:
    try:
        return file.read(MAX_FILE_BYTES)
    except OSError as error:
        raise BrokenImageError(error.strerror or str(error)) from error


def decode_image(data: bytes | Pixels, size: Size, white: float = 65535, suffix: str = "") -> DecodedImage:
    """Decode `data` and resize it to `size`, which is (height, width), without cropping.

    `white` is the value that maps to 255 in an image of more than 8 bits. `suffix` is the file's suffix,
    and is reported as a repair if it names another format. Raises `BrokenImageError`.
    """
    with translate_decoder_errors():
        image, repairs = _load_image(data, max(size), suffix)
        peak = 0.0
        if isinstance(image, np.ndarray):
            peak = float(image.max())
            image = Image.fromarray((image.clip(0, white) * (255 / white)).round().astype(np.uint8))
            repairs.append(ImageRepair.HIGH_BIT_DEPTH)
        if image.has_transparency_data:
            image = image.convert("RGBA")
            if image.getchannel("A").getextrema() != (255, 255):
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
                repairs.append(ImageRepair.TRANSPARENT)
        elif image.mode == "CMYK":
            repairs.append(ImageRepair.CMYK)
        if image.mode not in ("RGB", "L"):
            image = image.convert("RGB")
        if max(size) < _MIN_DRAFT_SIZE and isinstance(data, bytes) and data.startswith(_JPEG_MAGIC):
            thumbnail = decode_image(data, (_MIN_DRAFT_SIZE, _MIN_DRAFT_SIZE), white).thumbnail
        else:
            reduced = image.resize((THUMBNAIL_SIZE,) * 2, Image.Resampling.BILINEAR, reducing_gap=3)
            thumbnail = reduced.convert("RGB").tobytes()
        if image.size != size[::-1]:
            image = image.resize(size[::-1], Image.Resampling.BICUBIC, reducing_gap=3)
        pixels = (image if image.mode == "RGB" else image.convert("RGB")).tobytes()
        return DecodedImage(pixels, repairs, peak, thumbnail)


def measure_image(data: bytes | Pixels) -> tuple[int, int, float]:
    """Return the upright height, width and `peak` of `data`. A large JPEG is measured downscaled."""
    with translate_decoder_errors():
        image, _ = _load_image(data, _DEFAULT_SIZE)
        if isinstance(image, np.ndarray):
            return image.shape[0], image.shape[1], float(image.max())
        return image.height, image.width, 0


def has_few_colors(data: bytes) -> bool:
    """Return whether 24 values cover 95% of the image `data`, as in a mask, even one saved as JPEG."""
    with translate_decoder_errors():
        values = np.asarray(_load_image(data, _DEFAULT_SIZE)[0])
        counts = np.unique(values[..., 0] if values.ndim == 3 else values, return_counts=True)[1]
        return bool(np.sort(counts)[-24:].sum() >= 0.95 * counts.sum())


def compute_default_size(shapes: Sequence[Size]) -> Size:
    """Return the default classification input (height, width) for images of the (height, width) `shapes`."""
    height, width = median_low((h * w, (h, w)) for h, w in shapes)[1]
    if max(height, width) <= _MAX_NATIVE_SIZE:
        return max(height, 8), max(width, 8)
    aspect_ratio = min(max(median_low(w / h for h, w in shapes), 1 / 16), 16)
    # Multiples of 8 can be halved three times without a remainder.
    return round_input_size(min(math.sqrt(height * width), _DEFAULT_SIZE), aspect_ratio, 8)


def are_photographs(shapes: Sequence[Size]) -> bool:
    """Return whether `shapes` are large or varied, unlike those of a benchmark such as CIFAR-10."""
    modal_shape = mode(shapes)
    return max(modal_shape) > _MAX_NATIVE_SIZE or 2 * shapes.count(modal_shape) < len(shapes)


def get_white_level(peak: float) -> float:
    """Return the maximum of the smallest common range that includes `peak`: 16-bit files may hold 12 bits."""
    return next((white for white in (1, 255, 1023, 4095, 16383, 65535) if peak <= white), peak)


def _load_image(
    data: bytes | Pixels, draft_size: int, suffix: str = ""
) -> tuple[Image.Image | Floats, list[ImageRepair]]:
    """Return the upright image `data`, as an array if it has more than 8 bits, and the repairs applied.

    A JPEG may be decoded at a reduced resolution, down to `draft_size`.
    """
    if not isinstance(data, bytes):
        return Image.fromarray(data), []
    if not data:
        raise BrokenImageError("it is empty")
    image = open_image(data)
    # Phones write JPEG files that hold additional images, which Pillow calls MPO.
    image_format = "JPEG" if image.format == "MPO" else image.format
    has_wrong_suffix = suffix and Image.registered_extensions().get(suffix) != image_format
    repairs = [ImageRepair.WRONG_SUFFIX] if has_wrong_suffix else []
    is_16_bit_rgb = image_format == "PNG" and image.tile[0].args == "RGB;16B"
    image.draft(None, (draft_size, draft_size))
    image.load()
    if _apply_orientation(image):
        repairs.append(ImageRepair.ROTATED)
    if is_16_bit_rgb:
        # Pillow keeps only the high bytes. Read as little-endian, the file gives the low ones.
        low_bytes = open_image(data)
        low_bytes.tile = [low_bytes.tile[0]._replace(args="RGB;16L")]
        _apply_orientation(low_bytes)
        return np.asarray(image, np.float32) * 256 + np.asarray(low_bytes), repairs
    if image.mode.startswith(("I", "F")):
        return np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0), repairs
    return image, repairs


def open_image(data: bytes) -> ImageFile.ImageFile:
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    if image.width * image.height > _MAX_PIXELS:
        raise BrokenImageError(_TOO_MANY_PIXELS)
    return image


def _get_orientation(image: Image.Image) -> int:
    # Corrupt EXIF data is common, and does not make the image unusable.
    with suppress(Exception):
        if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in range(2, 9):
            return int(orientation or 1)
    return 1


def _apply_orientation(image: Image.Image) -> bool:
    """Transpose `image` in place according to its EXIF orientation, and return whether it changed."""
    if is_transposed := _get_orientation(image) > 1:
        # exif_transpose transposes the pixels first, and may then fail to rewrite the tags.
        with suppress(Exception):
            ImageOps.exif_transpose(image, in_place=True)
    return is_transposed


@contextmanager
def translate_decoder_errors() -> Iterator[None]:
    """Convert any exception from a decoder, except `MemoryError`, to `BrokenImageError`."""
    try:
        yield
    except (BrokenImageError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise BrokenImageError("it is not an image in a supported format") from error
    except Image.DecompressionBombError as error:
        raise BrokenImageError(_TOO_MANY_PIXELS) from error
    except Exception as error:  # Decoders raise anything from SyntaxError to struct.error.
        raise BrokenImageError(f"it is damaged ({error})") from error
