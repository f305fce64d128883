import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from nasmith.data.images import (
    BrokenImageError,
    ImageRepair,
    compute_default_size,
    decode_image,
    measure_image,
)
from tests.data.samples import create_noise_image, encode_image, prepare_dataset, write_file, write_image_tree

RED = Image.new("RGB", (8, 8), (200, 30, 30))


def decode_pixels(content, size=(8, 8), **options):
    return (
        np.frombuffer(decode_image(content, size, **options).pixels, np.uint8).reshape(*size, 3).astype(int)
    )


def create_raw_png(width, height, depth, rows):
    """Return an RGB PNG file with the raw `rows`, at a `depth` or size that Pillow cannot write."""
    header = struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows)), b"IEND"]
    body = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(body)


@pytest.mark.parametrize(
    ("content", "color", "expected_repairs"),
    [
        (encode_image(Image.new("L", (8, 8), 90)), (90, 90, 90), []),
        (encode_image(Image.new("1", (8, 8), 1)), (255, 255, 255), []),
        (encode_image(RED.convert("CMYK"), "JPEG"), (200, 30, 30), [ImageRepair.CMYK]),
        (encode_image(RED.convert("RGBA")), (200, 30, 30), []),
        (
            encode_image(Image.new("RGBA", (8, 8), (255, 0, 0, 128))),
            (255, 127, 127),
            [ImageRepair.TRANSPARENT],
        ),
        (encode_image(Image.new("LA", (8, 8), (0, 0))), (255, 255, 255), [ImageRepair.TRANSPARENT]),
        (encode_image(RED.quantize()), (200, 30, 30), []),
        (encode_image(RED.quantize(), transparency=0), (255, 255, 255), [ImageRepair.TRANSPARENT]),
        (encode_image(RED, "JPEG", exif=b"Exif\0\0nonsense"), (200, 30, 30), []),
        *(
            (encode_image(RED, image_format), (200, 30, 30), [])
            for image_format in ("BMP", "GIF", "TIFF", "WEBP", "PPM")
        ),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_decode_converts_color_modes_to_rgb(content, color, expected_repairs):
    assert np.abs(decode_pixels(content) - color).max() <= 3
    assert decode_image(content, (8, 8)).repairs == expected_repairs


def test_decode_reads_file_with_wrong_suffix():
    assert decode_image(encode_image(RED), (8, 8), suffix=".jpeg")[:3] == (
        RED.tobytes(),
        [ImageRepair.WRONG_SUFFIX],
        0,
    )
    assert (
        decode_image(
            encode_image(RED, "MPO", save_all=True, append_images=[RED]), (8, 8), suffix=".jpg"
        ).repairs
        == []
    )


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(("orientation", "quarter_turns"), [(3, 2), (6, 1), (8, 3)])
def test_decode_applies_exif_orientation(image_format, orientation, quarter_turns):
    upright = np.zeros((64, 32, 3), np.uint8)
    upright[:32, :16] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encode_image(Image.fromarray(np.rot90(upright, quarter_turns)), image_format, exif=exif)
    assert measure_image(content)[:2] == (64, 32)
    assert np.abs(decode_pixels(content, (64, 32)) - upright).mean() < 3


@pytest.mark.parametrize("white", [4095, 65535])
@pytest.mark.parametrize("is_rgb", [False, True])
def test_high_bit_depth_images_share_one_white_level(data_directory, white, is_rgb):
    ramp = np.tile(np.linspace(0, 1, 16), (16, 1))
    for index in range(6):
        scaled = np.roll(ramp, 2 * index, axis=1) * (white - index) / (1, 17)[index % 2]
        values = scaled.astype(np.uint16)
        rows = [row.repeat(3).astype(">u2").tobytes() for row in values]
        file = create_raw_png(16, 16, 16, rows) if is_rgb else encode_image(Image.fromarray(values))
        write_file(data_directory / ("bright", "dark")[index % 2] / f"{index}.png", file)
    train = prepare_dataset(data_directory).splits["train"]
    for image, label in zip(train.images, train.labels, strict=True):
        assert np.abs(np.sort(image, axis=1) - ramp[..., None] * (255, 15)[label]).max() <= 1


def test_high_bit_depth_image_outside_sample_is_scaled(data_directory):
    write_image_tree(data_directory, {"a": 160, "b": 160})
    write_file(data_directory / "b/last.png", encode_image(Image.fromarray(np.full((8, 8), 2048, np.uint16))))
    stored = np.concatenate([split.images for split in prepare_dataset(data_directory).splits.values()])
    assert (stored == 128).all(axis=(1, 2, 3)).sum() == 1


@pytest.mark.parametrize("image_format", ["PNG", "JPEG"])
def test_downscaling_is_antialiased(image_format):
    stripes = np.tile(np.array([0, 0, 255], np.uint8), (300, 133))
    assert (
        np.abs(
            decode_pixels(encode_image(Image.fromarray(stripes), image_format), (24, 32))[:, 1:-1] - 85
        ).max()
        < 12
    )


@pytest.mark.parametrize(
    ("shapes", "size"),
    [
        ([(28, 28)], (28, 28)),
        ([(4, 64)], (8, 64)),
        ([(96, 96)], (96, 96)),
        ([(1500, 2000)], (112, 144)),
        ([(2000, 1500), (2000, 1500), (10, 10)], (144, 112)),
        ([(10, 100_000)], (32, 512)),
    ],
)
def test_compute_default_size(shapes, size):
    assert compute_default_size(shapes) == size


def test_photographs_are_downscaled_unless_size_is_set(data_directory):
    for index in range(6):
        write_file(
            data_directory / "ab"[index % 2] / f"{index}.jpg",
            encode_image(Image.new("L", (2000, 1500), index), "JPEG"),
        )
    assert prepare_dataset(data_directory).splits["train"].images.shape == (2, 112, 144, 3)
    assert prepare_dataset(data_directory, size=(16, 24)).splits["train"].images.shape == (2, 16, 24, 3)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [12_000, 100_000])
def test_decode_rejects_oversized_image_from_header(size):
    with pytest.raises(BrokenImageError, match="limit of 120,000,000 pixels"):
        decode_image(create_raw_png(size, size, 8, []), (8, 8))


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(["JPEG", "PNG", "GIF", "WEBP"]), st.integers(0, 400), st.binary(max_size=2))
def test_corrupt_file_decodes_or_raises_broken_image_error(image_format, offset, replacement):
    content = encode_image(create_noise_image(0), image_format)
    with suppress(BrokenImageError):
        assert len(decode_image(content[:offset] + replacement + content[offset + 1 :], (8, 8)).pixels) == 192
