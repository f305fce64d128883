"""A prepared dataset, and its files in the cache."""

import mmap
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy
from PIL import Image
from pydantic import BaseModel

from nasmith.data.arrays import Indices, Pixels
from nasmith.data.boxes import Boxes
from nasmith.data.split_plan import SplitPlan
from nasmith.schemas.data import ChannelValues, DataSummary
from nasmith.utils.parallel import map_in_threads

IMAGES_FILE = "images.u8"
_LABELS_FILE = "labels.i64"
_BOXES_FILE = "boxes.safetensors"
_MASKS_FILE = "masks.u8"
_HEADER_FILE = "dataset.json"
_MAX_STATISTICS_PIXELS = 2**26
# Without this flag, which Python defines only from 3.13, Linux rejects a private mapping larger than memory.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


@dataclass(frozen=True)
class Split:
    """Images and their labels, shuffled so that every prefix is a stratified sample."""

    images: Pixels
    """Shape (N, H, W, 3). Memory-mapped copy-on-write, so a write affects only this process."""
    labels: Indices
    boxes: Boxes | None = None
    masks: Pixels | None = None
    """Shape (N, H, W). Memory-mapped like `images`."""

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Dataset:
    """Decoded splits. `mean` and `std` are the training images' channel statistics, on a scale of 0 to 1."""

    summary: DataSummary
    splits: dict[str, Split]
    mean: ChannelValues
    std: ChannelValues

    def select_task(self, task: str) -> "Dataset":
        """Return a dataset with the same splits and the summary of `task`."""
        return replace(self, summary=self.summary.tasks[task])


class _Header(BaseModel):
    summary: DataSummary
    mean: ChannelValues
    std: ChannelValues


def finalize_dataset(directory: Path, plan: SplitPlan, check_cancelled: Callable[[], None]) -> None:
    """Reorder the `IMAGES_FILE` in `directory` according to `plan`, and write the labels and the header."""
    summary, order, labels, boxes, masks = plan
    _reorder_rows(directory / IMAGES_FILE, order, summary.size[0] * summary.size[1] * 3, check_cancelled)
    images = _map_pixels(directory / IMAGES_FILE, summary)
    mean, std = _compute_channel_statistics(images[: summary.splits["train"].images])
    (directory / _LABELS_FILE).write_bytes(labels.astype(np.int64).tobytes())
    if boxes:
        (directory / _BOXES_FILE).write_bytes(safetensors.numpy.save(boxes._asdict()))
    if masks:
        rows = map_in_threads(lambda index: masks.read(index, summary.size), order.tolist(), check_cancelled)
        with (directory / _MASKS_FILE).open("wb") as file:
            file.writelines(rows)
    header = _Header(summary=summary, mean=mean, std=std)
    (directory / _HEADER_FILE).write_bytes(header.model_dump_json().encode())


def load_dataset(directory: Path) -> Dataset | None:
    """Return the dataset in `directory`, or None if it is missing or corrupt."""
    try:
        header = _Header.model_validate_json((directory / _HEADER_FILE).read_bytes())
        summary, boxes = header.summary, None
        images = _map_pixels(directory / IMAGES_FILE, summary)
        labels = np.fromfile(directory / _LABELS_FILE, np.int64).reshape(len(images))
        if "detection" in summary.tasks:
            boxes = Boxes(**safetensors.numpy.load((directory / _BOXES_FILE).read_bytes()))
        masks = _map_pixels(directory / _MASKS_FILE, summary, ()) if "segmentation" in summary.tasks else None
    except (FileNotFoundError, NotADirectoryError, PermissionError, ValueError, safetensors.SafetensorError):
        return None
    splits, rows = {}, slice(0, 0)
    for name, split in summary.splits.items():
        rows = slice(rows.stop, rows.stop + split.images)
        split_boxes = boxes.take(np.arange(rows.start, rows.stop)) if boxes else None
        splits[name] = Split(images[rows], labels[rows], split_boxes, None if masks is None else masks[rows])
    return Dataset(summary, splits, header.mean, header.std)


def _map_pixels(path: Path, summary: DataSummary, channel_shape: tuple[int, ...] = (3,)) -> Pixels:
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    image_count = sum(split.images for split in summary.splits.values())
    return np.frombuffer(mapping, np.uint8).reshape(image_count, *summary.size, *channel_shape)


def _reorder_rows(path: Path, order: Indices, row_bytes: int, check_cancelled: Callable[[], None]) -> None:
    """Rewrite the file `path` to hold the rows `order`, each of `row_bytes`.

    The permutation is applied in place, cycle by cycle, so that the disk never holds a second copy.
    """
    dropped_rows = np.setdiff1d(np.arange(path.stat().st_size // row_bytes), order)
    source_rows = np.concatenate([order, dropped_rows]).tolist()
    with path.open("r+b", buffering=0) as file:
        read_row = partial(os.pread, file.fileno(), row_bytes)
        for start in range(len(source_rows)):
            if source_rows[start] == start:
                continue
            start_pixels, row = read_row(start * row_bytes), start
            while (source_row := source_rows[row]) != row:
                pixels = start_pixels if source_row == start else read_row(source_row * row_bytes)
                if os.pwrite(file.fileno(), pixels, row * row_bytes) != row_bytes:
                    raise OSError("the disk is full")
                source_rows[row], row = row, source_row
                if row % 256 == 0:
                    check_cancelled()
        file.truncate(len(order) * row_bytes)


def _compute_channel_statistics(images: Pixels) -> tuple[ChannelValues, ChannelValues]:
    """Return each channel's mean and standard deviation over the first pixels of `images`."""
    pixels = images.reshape(1, -1, 3)[:, :_MAX_STATISTICS_PIXELS]
    chunks = np.array_split(pixels, pixels.shape[1] // 2**20 + 1, axis=1)
    histogram = np.sum([Image.fromarray(chunk).histogram() for chunk in chunks], axis=0)
    frequencies, levels = histogram.reshape(3, 256) / pixels.shape[1], np.linspace(0, 1, 256)
    mean = frequencies @ levels
    # The lower bound prevents a division by zero when a constant channel is normalized.
    std = np.sqrt((frequencies @ levels**2 - mean**2).clip(min=255**-2))
    return tuple(mean.tolist()), tuple(std.tolist())
