"""Small datasets in which each image's color encodes its ID."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from nasmith.data.prepare import prepare
from nasmith.schemas.data import DataSpec


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def create_id_png(image_id, size=(8, 8)):
    """Return a PNG file whose color encodes `image_id`."""
    return encode_image(Image.new("RGB", size, (image_id % 256, image_id // 256, 77)))


def get_image_ids(split):
    """Return the ID of each image in `split`."""
    return [int(image[0, 0, 0]) + 256 * int(image[0, 0, 1]) for image in split.images]


def get_classes_by_id(dataset):
    """Map the ID of each image in `dataset` to its class name."""
    return {
        image_id: dataset.summary.classes[label]
        for split in dataset.splits.values()
        for image_id, label in zip(get_image_ids(split), split.labels, strict=True)
    }


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def write_image_tree(root, counts):
    """Write `counts[directory]` images to each directory under `root`. Returns each image ID's directory."""
    directories = [directory for directory, count in counts.items() for _ in range(count)]
    for image_id, directory in enumerate(directories):
        write_file(root / directory / f"{image_id}.png", create_id_png(image_id))
    return dict(enumerate(directories))


def write_table(path, labels, start=0, names=None, columns=("image", "label"), **options):
    """Write a Parquet file with one image for each of `labels`, whose IDs begin at `start`."""
    images = [{"bytes": create_id_png(start + row), "path": "cat/0.png"} for row in range(len(labels))]
    write_columns(path, dict(zip(columns, (images, labels), strict=False)), names, **options)


def write_columns(path, columns, names=None, **options):
    """Write `columns` as a Parquet file, with `names` as the second column's Hugging Face classes."""
    table = pa.table(columns)
    if names:
        features = {table.column_names[1]: {"names": names, "_type": "ClassLabel"}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)


def create_noise_image(seed, shape=(16, 16, 3)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, shape, np.uint8))


def prepare_dataset(path, **settings):
    """Prepare the dataset at `path` with the `DataSpec` fields `settings`, in a cache beside it."""
    return prepare(DataSpec(path=str(path), **settings), cache=path.parent / ".cache")


def get_split_sizes(summary):
    return [split.images for split in summary.splits.values()]
