"""Decodes all images of a source on a thread pool, with bounded memory."""

import hashlib
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from typing import BinaryIO, TypeVar

import numpy as np

from nasmith.data import images
from nasmith.data.arrays import Indices, Size
from nasmith.data.duplicates.signatures import SignatureBuilder, Signatures
from nasmith.data.images import BrokenImageError, DecodedImage, ImageRepair
from nasmith.data.source import EncodedImage, Source, format_names
from nasmith.errors import DataError
from nasmith.utils.parallel import THREAD_COUNT

T = TypeVar("T")

_MAX_BATCH_BYTES = 2**22
_MAX_BATCH_IMAGES = 128
# Smaller images spend most of their time in Python, where concurrent threads only contend for the GIL.
_MIN_PARALLEL_BYTES = 2**13


@dataclass
class DecodingReport:
    """The result of decoding a source. Images are identified by their index in the source."""

    size: Size
    groups: Indices
    """For each image, the first one with the same pixels (or file bytes), or -1 if it is broken."""
    signatures: Signatures
    errors: dict[int, str] = field(default_factory=dict)
    repairs: dict[ImageRepair, list[int]] = field(default_factory=dict)
    peak: float = 0
    """The largest `DecodedImage.peak`."""

    def format_errors(self, source: Source) -> str:
        return format_names([f"{source.get_name(index)} ({error})" for index, error in self.errors.items()])


def measure_sample(source: Source, check_cancelled: Callable[[], None]) -> tuple[list[Size], float]:
    """Return the (height, width) of a sample of the images in `source`, and their largest `peak`."""
    image_count, shapes, peak = len(source.labels), [], 0.0
    # Sampling runs of consecutive images leaves most row groups of a large Parquet file unread.
    starts = np.linspace(0, image_count, 32, endpoint=False, dtype=np.int64)
    indices = np.unique((starts[:, None] + np.arange(3)).clip(max=image_count - 1))
    results = _map_images(source, indices, lambda image: images.measure_image(image.load()), 0)
    with closing(results):
        for result in results:
            check_cancelled()
            if not isinstance(result, BrokenImageError):
                shapes.append(result[:2])
                peak = max(peak, result[2])
    return shapes or [(8, 8)], peak


def decode_source(
    source: Source,
    size: Size,
    estimated_peak: float,
    output: BinaryIO | None,
    report_progress: Callable[[int], None],
    hash_files: bool = False,
) -> DecodingReport:
    """Decode every image of `source` at `size`, and write it to `output`. A broken image is written as zeros.

    Decoding restarts if `estimated_peak` gives too low a white level. `report_progress` receives an image
    index. With `hash_files`, `DecodingReport.groups` compares file bytes instead of decoded pixels.
    """
    image_count, row_bytes = len(source.labels), size[0] * size[1] * 3
    builder, white_level = SignatureBuilder(image_count), images.get_white_level(estimated_peak)
    report = DecodingReport(size, np.full(image_count, -1, np.int64), builder.signatures)
    first_indices: dict[bytes, int] = {}

    def decode_and_hash(image: EncodedImage) -> tuple[bytes, DecodedImage]:
        data = image.load()
        decoded = images.decode_image(data, size, white_level, image.suffix)
        content = data if hash_files else decoded.pixels + decoded.thumbnail
        return hashlib.sha256(content if isinstance(content, bytes) else content.data).digest(), decoded

    with closing(_map_images(source, np.arange(image_count), decode_and_hash, row_bytes)) as results:
        for index, result in enumerate(results):
            if isinstance(result, BrokenImageError):
                pixels, report.errors[index] = bytes(row_bytes), str(result)
                if len(report.errors) > max(image_count // 5, min(image_count // 2, 10)):
                    errors = report.format_errors(source)
                    raise DataError(f"too many of the {image_count:,} images are broken: {errors}")
            else:
                digest, (pixels, repairs, peak, thumbnail) = result
                builder.add_thumbnail(index, thumbnail)
                report.groups[index] = first_indices.setdefault(digest, index)
                report.peak = max(report.peak, peak)
                for repair in repairs:
                    report.repairs.setdefault(repair, []).append(index)
            if output:
                output.write(pixels)
            if index % 16 == 0:
                report_progress(index)
    # All images need the same white level, or a dark image would become as bright as a light one.
    if report.peak > white_level:
        if output:
            output.seek(0)
        return decode_source(source, size, report.peak, output, report_progress, hash_files)
    builder.flush_batch()
    return report


def _map_images(
    source: Source, indices: Indices, function: Callable[[EncodedImage], T], result_bytes: int
) -> Generator[T | BrokenImageError, None, None]:
    """Apply `function` to the images `indices` of `source` on a thread pool, and yield the results in order.

    A `BrokenImageError` is yielded instead of raised. `result_bytes` is the size of one result.
    """

    def process_image(image: EncodedImage) -> T | BrokenImageError:
        try:
            return function(image)
        except BrokenImageError as error:
            # The original exception's traceback would keep the file's bytes in memory.
            return BrokenImageError(str(error))

    pool, pending = ThreadPoolExecutor(THREAD_COUNT), deque[Future[list[T | BrokenImageError]]]()
    with warnings.catch_warnings(), closing(source.read(indices)) as stream:
        warnings.filterwarnings("ignore", module=r"PIL\.")
        try:
            for batch in _iterate_batches(stream, result_bytes):
                pending.append(pool.submit(list, map(process_image, batch)))
                is_small = max(result_bytes, *(image.byte_count for image in batch)) < _MIN_PARALLEL_BYTES
                while len(pending) > (0 if is_small else 2 * THREAD_COUNT):
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def _iterate_batches(stream: Iterable[EncodedImage], result_bytes: int) -> Iterator[list[EncodedImage]]:
    batch, byte_count = [], 0
    for image in stream:
        batch.append(image)
        byte_count += image.byte_count + result_bytes
        if byte_count >= _MAX_BATCH_BYTES or len(batch) == _MAX_BATCH_IMAGES:
            yield batch
            batch, byte_count = [], 0
    if batch:
        yield batch
