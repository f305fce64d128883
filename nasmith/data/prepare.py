"""Validates a dataset, or decodes it once into the cache."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from nasmith.data.boxes import compute_detection_input_size
from nasmith.data.cache import DiskCache
from nasmith.data.dataset import IMAGES_FILE, Dataset, finalize_dataset, load_dataset
from nasmith.data.decoding import decode_source, measure_sample
from nasmith.data.duplicates.index import DuplicateIndex
from nasmith.data.files import IMAGE_SUFFIXES
from nasmith.data.formats.builtin import read_builtin_dataset
from nasmith.data.formats.registry import select_reader
from nasmith.data.images import MAX_FILE_BYTES, are_photographs, compute_default_size, get_white_level
from nasmith.data.masks import compute_segmentation_input_size
from nasmith.data.source import Source
from nasmith.data.split_plan import SplitPlan, plan_splits
from nasmith.errors import DataError
from nasmith.schemas.data import NAMED_DATASETS, DataSpec, DataSummary, scale_input_size

# Increment this whenever the same files and settings would be stored differently. Stored jobs hold
# fingerprints of earlier versions, so `_decode_and_split` must still reproduce each of them.
CACHE_VERSION = 2
# These settings were added after fingerprints were first stored, so their defaults must not be hashed.
_ADDED_SETTINGS = ("exif", "size_factor", "task", "ignore")

ProgressHook = Callable[[int, int], None]
"""Receives the number of decoded images and the total, which is 0 until it is known. May raise to cancel."""


@dataclass
class _Progress:
    callback: ProgressHook | None = None
    decoded_count: int = 0
    total_count: int = 0

    def report(self, decoded_count: int = 0) -> None:
        """Call `callback`, which may raise to cancel. The reported `decoded_count` never decreases."""
        self.decoded_count = max(self.decoded_count, decoded_count)
        if self.callback:
            self.callback(self.decoded_count, self.total_count)


def check_dataset(
    spec: DataSpec, *, cache: Path, roots: Sequence[Path] | None = None, progress: ProgressHook | None = None
) -> DataSummary:
    """Return the summary that `prepare` would give for the same arguments, without storing any image."""
    tracker = _Progress(progress)
    keys, read_source = _identify_source(spec, cache, roots, tracker)
    return _decode_and_split(read_source(), spec, keys[CACHE_VERSION], CACHE_VERSION, tracker).summary


def prepare(
    spec: DataSpec,
    *,
    cache: Path,
    roots: Sequence[Path] | None = None,
    progress: ProgressHook | None = None,
    cap_bytes: int = 50 * 2**30,
    fingerprint: str | None = None,
) -> Dataset:
    """Return the dataset `spec`, and decode it into the directory `cache` unless it is already there.

    No file outside `roots` is read, unless that is None. Other entries are evicted to keep the cache within
    `cap_bytes`. If `fingerprint`, from a stored job, is that of this data under an earlier cache version,
    the dataset gets that version's splits.
    """
    tracker, store = _Progress(progress), DiskCache(cache, load_dataset)
    keys, read_source = _identify_source(spec, cache, roots, tracker)
    version = next((version for version, key in keys.items() if key == fingerprint), CACHE_VERSION)
    key, reserve = keys[version], partial(store.reserve_space, max_bytes=cap_bytes)

    def write_dataset(directory: Path) -> None:
        with (directory / IMAGES_FILE).open("wb") as output:
            plan = _decode_and_split(read_source(), spec, key, version, tracker, output, reserve)
        if empty := [name for name, split in plan.summary.splits.items() if not split.images]:
            raise DataError(f"too few distinct images to cut a {empty[0]} split; a class needs three")
        finalize_dataset(directory, plan, tracker.report)

    return store.open(key) or store.build(key, write_dataset, tracker.report)


def open_cached_dataset(cache: Path, fingerprint: str) -> Dataset | None:
    """Return the dataset with `fingerprint` if it is in the directory `cache`, without reading its source."""
    return DiskCache(cache, load_dataset).open(fingerprint)


def read_source_for_labeling(spec: DataSpec, cache: Path) -> Source:
    """Return the undecoded images of `spec` for pseudo-labeling. They need not have any labels."""
    if spec.path is None:
        return _identify_source(spec, cache, None, _Progress())[1]()
    return select_reader(spec, None, lambda: None, unlabeled=True).read()


def _identify_source(
    spec: DataSpec, cache: Path, roots: Sequence[Path] | None, tracker: _Progress
) -> tuple[dict[int, str], Callable[[], Source]]:
    """Return the fingerprint of `spec` under each cache version, and a function that reads its source."""
    unset = [name for name in _ADDED_SETTINGS if getattr(spec, name) == DataSpec.model_fields[name].default]
    settings = spec.model_dump_json(exclude={"path", *unset})
    digests = [hashlib.sha256(f"{version} {settings}".encode()) for version in range(1, CACHE_VERSION + 1)]
    if spec.path is not None:
        files, read_source, tracker.total_count = select_reader(spec, roots, tracker.report)
    elif spec.name in NAMED_DATASETS:
        files, read_source = [], partial(read_builtin_dataset, spec.name, cache, tracker.report)
    else:
        raise DataError(f"no dataset is named {spec.name}; the public ones are {', '.join(NAMED_DATASETS)}")
    # Hash contents instead of timestamps, so that copies on different nodes agree and every edit is detected.
    for index, file in enumerate(files):
        if index % 16 == 0:
            tracker.report()
        content_hash = hashlib.sha256()
        if file.suffix not in IMAGE_SUFFIXES or file.size <= MAX_FILE_BYTES:
            with suppress(OSError), file.open() as stream:
                while chunk := stream.read(min(file.size, 2**22)):
                    content_hash.update(chunk)
                    if len(chunk) < file.size:
                        tracker.report()
        for digest in digests:
            digest.update(f"{file.name}\0{file.size}\0".encode() + content_hash.digest())
    return {version: digest.hexdigest()[:32] for version, digest in enumerate(digests, 1)}, read_source


def _decode_and_split(
    source: Source,
    spec: DataSpec,
    fingerprint: str,
    version: int,
    tracker: _Progress,
    output: BinaryIO | None = None,
    reserve_bytes: Callable[[int], None] = lambda _: None,
) -> SplitPlan:
    """Decode `source` into `output`, and plan its splits as the cache `version` does.

    `reserve_bytes` receives the size of the decoded data before any of it is written.
    """
    tracker.total_count = image_count = len(source.labels)
    if not image_count:
        raise DataError("the dataset holds no images")
    shapes, peak = measure_sample(source, tracker.report)
    has_photographs, has_masks = are_photographs(shapes), "segmentation" in source.by_task
    box_source = source.by_task.get("detection", source)
    if box_source.boxes and box_source.image_sizes is not None:
        size = spec.size or compute_detection_input_size(box_source.boxes, box_source.image_sizes)
    elif has_masks and source.image_sizes is not None:
        size = spec.size or compute_segmentation_input_size(source.image_sizes)
    else:
        size = spec.size or (has_photographs and spec.photo_size) or compute_default_size(shapes)
    size = scale_input_size((size, size) if isinstance(size, int) else size, spec.size_factor)
    reserve_bytes(image_count * size[0] * size[1] * (3 + has_masks))
    report = decode_source(source, size, peak, output, tracker.report, version == 1)
    tracker.report(image_count)
    index = DuplicateIndex(source, report.groups, report.signatures, tracker.report) if version > 1 else None
    plan = plan_splits(source, report, spec, fingerprint, index)
    plan.summary.photographs = has_photographs
    if report.peak:
        plan.summary.white = get_white_level(report.peak)
    return plan
