"""Reads the built-in datasets, which a job selects by name."""

from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nasmith.data import digits
from nasmith.data.arrays import Indices, Pixels
from nasmith.data.cache import acquire_file_lock
from nasmith.data.download import download_file
from nasmith.data.source import TEST, TRAIN, EncodedImage, Source
from nasmith.errors import DataError
from nasmith.schemas.data import SPLITS

_TORCHVISION_CLASSES = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "fashion-mnist": "FashionMNIST"}

_Arrays = tuple[list[str], dict[int, tuple[Pixels, Indices]]]
"""The class names, and the images and labels of each split."""


def read_builtin_dataset(name: str, cache_directory: Path, check_cancelled: Callable[[], None]) -> Source:
    """Generate the dataset `name`, or download it into `cache_directory` unless it is already there."""
    load = _generate_digits if name == "digits" else partial(_download, name, cache_directory / "downloads")
    classes, arrays = load(check_cancelled)
    images = [image for pixels, _ in arrays.values() for image in pixels]

    def read_images(indices: Indices) -> Generator[EncodedImage, None, None]:
        for index in indices.tolist():
            yield EncodedImage(partial(np.ascontiguousarray, images[index]), images[index].nbytes)

    return Source(
        format="generated" if name == "digits" else "torchvision",
        classes=classes,
        labels=np.concatenate([labels for _, labels in arrays.values()]),
        splits=np.repeat(list(arrays), [len(labels) for _, labels in arrays.values()]),
        read=read_images,
        get_name=lambda index: f"image {index}",
        has_class_indices=True,
        flip=name != "digits",
    )


def _generate_digits(check_cancelled: Callable[[], None]) -> _Arrays:
    arrays = {}
    for split, count in digits.SPLIT_SIZES.items():
        check_cancelled()
        scenes = list(digits.generate_scenes(split, count))
        arrays[SPLITS.index(split)] = np.stack([s.image for s in scenes]), np.array([s.label for s in scenes])
    return digits.CLASS_NAMES, arrays


def _download(name: str, directory: Path, check_cancelled: Callable[[], None]) -> _Arrays:
    """Load the torchvision dataset `name` from `directory`, downloading missing or corrupt archives."""
    from torchvision import datasets

    dataset_class, root = getattr(datasets, _TORCHVISION_CLASSES[name]), directory / name
    if issubclass(dataset_class, datasets.MNIST):
        base_url, raw_directory = dataset_class.mirrors[0], root / dataset_class.__name__ / "raw"
        archives = [(base_url + file, raw_directory / file, md5) for file, md5 in dataset_class.resources]
    else:
        archives = [(dataset_class.url, root / dataset_class.filename, dataset_class.tgz_md5)]

    def load_splits() -> dict[int, Any]:
        return {split: dataset_class(root, train=split == TRAIN) for split in (TRAIN, TEST)}

    with acquire_file_lock(directory / f"{name}.lock", check_cancelled):
        try:
            splits = load_splits()
        except Exception:  # For missing or truncated files, torchvision propagates any error of its parsers.
            # torchvision's own download has no timeout and cannot be cancelled.
            try:
                for url, path, md5 in archives:
                    if not datasets.utils.check_integrity(path, md5):
                        download_file(url, path, md5, check_cancelled)
                    datasets.utils.extract_archive(path)
            except (DataError, OSError) as error:
                raise DataError(
                    f"cannot download {name} into {root}: {error}. "
                    "Without internet access, set `data.path` to a local copy, or use the dataset `digits`"
                ) from error
            splits = load_splits()
    arrays = {split: (np.asarray(part.data), np.asarray(part.targets)) for split, part in splits.items()}
    return list(splits[TRAIN].classes), arrays
