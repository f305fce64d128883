"""Reads Parquet files in the Hugging Face layout: a column of encoded images and a column of labels."""

import json
import re
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from nasmith.data.arrays import Indices
from nasmith.data.files import DataFile, get_natural_sort_key
from nasmith.data.formats.image_index import infer_split
from nasmith.data.images import BrokenImageError
from nasmith.data.source import (
    TRAIN,
    EncodedImage,
    Source,
    create_wrong_task_error,
    format_names,
    parse_split_name,
    pluralize_count,
)
from nasmith.errors import DataError

_IMAGE_COLUMNS = ("image", "img")
_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "category", "target")
_BOX_COLUMNS = ("objects", "bbox", "bboxes", "boxes")
_BATCH_BYTES = 2**23

Label = int | str


class _Shard(NamedTuple):
    file: DataFile
    split: int
    image_column: str
    labels: list[Label | None]
    class_names: Sequence[str] = ()
    """The names that the file's metadata gives to the labels 0, 1 and so on."""


def has_image_column(file: DataFile) -> bool:
    with _open_parquet(file) as parquet:
        return any(_is_binary(column.type) for column in parquet.schema_arrow)


def read_parquet(files: Sequence[DataFile]) -> Source:
    """Read the labels in `files`, excluding rows that have none. The images are read on demand."""
    splits, repairs, notes = _assign_splits(files)
    shards = [_read_shard(file, split) for file, split in splits.items()]
    declared_classes = list(dict.fromkeys(name for shard in shards for name in shard.class_names))
    # A negative label marks an unlabeled row, except in the convention of -1 and 1 for two classes.
    train_labels = {label for shard in shards if shard.split == TRAIN for label in shard.labels}
    is_signed = not declared_classes and train_labels == {-1, 1}

    shard_rows, names, incomplete = [], list[str](), []
    for shard in shards:
        class_names = {
            label: _get_class_name(shard.file, label, shard.class_names or declared_classes)
            for label in set(shard.labels)
            if label is not None and (isinstance(label, str) or label >= 0 or is_signed)
        }
        if is_signed and shard.split != TRAIN and set(class_names) == {-1}:
            class_names = {}
        labeled = {row: class_names[label] for row, label in enumerate(shard.labels) if label in class_names}
        shard_rows.append(np.array(list(labeled), np.int64))
        names += labeled.values()
        if len(labeled) < len(shard.labels):
            incomplete.append(shard.file.name)
    if incomplete:
        if not names:
            raise DataError(f"none of the rows of {format_names(incomplete)} has a label")
        row_count = pluralize_count(sum(len(shard.labels) for shard in shards) - len(names), "row")
        repairs.append(f"Excluded {row_count} without a label, in {format_names(incomplete)}.")

    classes = declared_classes + sorted(set(names) - set(declared_classes), key=get_natural_sort_key)
    class_indices = {name: index for index, name in enumerate(classes)}
    shard_indices = np.repeat(np.arange(len(shards)), list(map(len, shard_rows)))
    row_indices = np.concatenate(shard_rows)

    def read_images(indices: Indices) -> Generator[EncodedImage, None, None]:
        for group in np.split(indices, np.flatnonzero(np.diff(shard_indices[indices])) + 1):
            if len(group):
                yield from _read_shard_images(shards[shard_indices[group[0]]], row_indices[group])

    return Source(
        format="parquet",
        classes=classes,
        labels=np.array([class_indices[name] for name in names], np.int64),
        splits=np.array([shard.split for shard in shards], np.int64)[shard_indices],
        read=read_images,
        get_name=lambda index: f"{shards[shard_indices[index]].file.name} row {row_indices[index]}",
        has_class_indices=bool(declared_classes),
        repairs=repairs,
        notes=notes,
    )


def _assign_splits(files: Sequence[DataFile]) -> tuple[dict[DataFile, int], list[str], list[str]]:
    """Return the split of each of `files`, by the first path component that names one, repairs and notes."""
    # Directories that all files share, such as an archive's wrapper, do not indicate a split.
    depth = 0
    while all(len(file.parts) > depth + 1 and file.parts[depth] == files[0].parts[depth] for file in files):
        depth += 1
    inferred = {file: infer_split((*file.parts[depth:-1], file.stem)[::-1]) for file in files}
    distinct_splits = set(inferred.values())
    notes, repairs = [], []
    if TRAIN in distinct_splits:
        splits = {file: split for file, split in inferred.items() if split is not None}
        if unknown := [file.name for file in files if file not in splits]:
            repairs.append(f"Excluded {format_names(unknown)}, named as neither train, validation nor test.")
    elif None in distinct_splits:
        splits = {file: TRAIN if split is None else split for file, split in inferred.items()}
    elif len(distinct_splits) == 1:
        splits = dict.fromkeys(files, TRAIN)
        notes.append(f"Treated {format_names([file.name for file in files])} as the whole dataset.")
    else:
        raise DataError(f"there is no training file, only {format_names([file.name for file in files])}")

    directories = {file.parts[depth:-1] for file in splits}
    subsets = {"/".join(p for p in parts if parse_split_name(p) is None) or "." for parts in directories}
    if len(subsets) > 1:
        raise DataError(
            f"the Parquet files are in several directories ({format_names(sorted(subsets))}), "
            "which may be different datasets; use one of them as `data.path`"
        )
    counts = Counter(match.groups() for f in splits if (match := re.match(r"(.*)-\d+-of-(\d+)", f.name)))
    if gaps := [f"{name} has {n} of {int(total)}" for (name, total), n in counts.items() if n < int(total)]:
        repairs.append(f"Continued with missing shards: {format_names(gaps)}.")
    return splits, repairs, notes


@contextmanager
def _open_parquet(file: DataFile) -> Iterator[Any]:
    try:
        with file.open() as stream:
            # Without a buffer size, Arrow loads a row group's whole column, which may be the whole file.
            yield pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise DataError(f"{file.name} is not a readable Parquet file: {error}") from error


def _is_binary(data_type: Any) -> bool:
    """Return whether the Arrow `data_type` is binary, or a struct with a binary field `bytes`."""
    if pa.types.is_struct(data_type):
        return any(child.name == "bytes" and _is_binary(child.type) for child in data_type)
    return data_type in (pa.binary(), pa.large_binary(), pa.binary_view())


def _find_column(columns: Sequence[str], candidates: Sequence[str]) -> str | None:
    """Return the one of `columns` that matches the earliest of the lowercase `candidates`, if any."""
    return next((column for name in candidates for column in columns if column.lower() == name), None)


def _read_class_names(file: DataFile, schema: Any) -> dict[str, list[str]]:
    """Return the class names of each ClassLabel column in the `schema` of `file`."""
    try:
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = metadata.get("info", {}).get("features") or {}
        return {
            column: _disambiguate_names([str(name) for name in feature["names"]])
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("names")
        }
    except (ValueError, AttributeError, TypeError) as error:
        raise DataError(f"the Hugging Face metadata of {file.name} is invalid: {error}") from error


def _disambiguate_names(names: list[str]) -> list[str]:
    """Append its index to each duplicate in `names`. ImageNet, for example, has two classes named `crane`."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)]


def _read_shard(file: DataFile, split: int) -> _Shard:
    """Find the image column of `file` and read its labels, which are required if `split` is TRAIN."""
    with _open_parquet(file) as parquet:
        # The columns of an empty shard may have no type.
        if not parquet.metadata.num_rows:
            return _Shard(file, split, "", [])
        schema = parquet.schema_arrow
        image_columns = [column.name for column in schema if _is_binary(column.type)]
        class_names = _read_class_names(file, schema)
        hint = f"its columns are {format_names(schema.names, 10)}"
        image = image_columns[0] if len(image_columns) == 1 else _find_column(image_columns, _IMAGE_COLUMNS)
        if image is None:
            raise DataError(f"{file.name} has no column `image` or `img` with encoded images; {hint}")
        label = _find_column(schema.names, _LABEL_COLUMNS)
        if label is None and len(class_names) == 1 and set(class_names) <= set(schema.names):
            (label,) = class_names
        if label is None or label in image_columns or pa.types.is_nested(schema.field(label).type):
            if box_column := _find_column(schema.names, _BOX_COLUMNS):
                raise create_wrong_task_error("detection", f"boxes in column `{box_column}` of {file.name}")
            if masks := [column for column in image_columns if column != image]:
                raise create_wrong_task_error("segmentation", f"masks in column `{masks[0]}` of {file.name}")
        if label is None:
            if split == TRAIN:
                raise DataError(f"{file.name} has no column `label`, `labels` or `fine_label`; {hint}")
            return _Shard(file, split, image, [None] * parquet.metadata.num_rows)
        values = parquet.read([label], use_threads=False).column(0).to_pylist()
    labels = [_parse_label(file, label, value) for value in values]
    return _Shard(file, split, image, labels, class_names.get(label, ()))


def _parse_label(file: DataFile, column: str, value: object) -> Label | None:
    """Convert a `value` from `column` of `file` to a label, or to None if it is missing."""
    match value:
        case None | "":
            return None
        case bool():
            return str(value)
        case int() | str():
            return value
        # pandas converts an integer column to floats if a value is missing.
        case float() if value.is_integer():
            return int(value)
        case float() if np.isnan(value):
            return None
    raise DataError(f"column `{column}` of {file.name} contains {value!r:.60}, expected an integer or a name")


def _get_class_name(file: DataFile, label: Label, class_names: Sequence[str]) -> str:
    if isinstance(label, str) or not class_names:
        return str(label)
    if label >= len(class_names):
        raise DataError(f"{file.name} has the label {label}, but names only {len(class_names)} classes")
    return class_names[label]


def _read_shard_images(shard: _Shard, rows: Indices) -> Iterator[EncodedImage]:
    """Yield the images in the ascending `rows` of `shard`, reading only the row groups that contain them."""
    with _open_parquet(shard.file) as parquet:
        offset = 0
        for group_index in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(group_index)
            start, stop = np.searchsorted(rows, (offset, offset + group.num_rows))
            requested_rows = set((rows[start:stop] - offset).tolist())
            offset += group.num_rows
            if not requested_rows:
                continue
            batch_size = min(max(_BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1), 1), 256)
            batches = parquet.iter_batches(batch_size, [group_index], [shard.image_column], use_threads=False)
            cells = (cell for batch in batches for cell in batch.column(0).to_pylist())
            for row in range(max(requested_rows) + 1):
                cell = next(cells, None)
                if row in requested_rows:
                    data = cell["bytes"] if isinstance(cell, dict) else cell
                    yield EncodedImage(partial(_require_bytes, data), len(data or b""))


def _require_bytes(data: bytes | None) -> bytes:
    if data is None:
        raise BrokenImageError("it contains no image bytes, and paths in a Parquet file are not followed")
    return data
