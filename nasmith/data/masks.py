"""The masks of a segmentation dataset, and its default input size."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nasmith.data.arrays import Indices
from nasmith.data.boxes import Boxes, compute_input_size

IGNORE_INDEX = 255
"""The value of an unlabeled pixel in a stored mask."""
_MAX_INPUT_SIZE = 512
"""The upper bound on the square root of the default input's area."""


class Masks(NamedTuple):
    class_boxes: Boxes
    """A full-image box for each class in each mask, from which splits are stratified and counted."""
    read: Callable[[int, tuple[int, int]], bytes]
    """Maps an image index and a (height, width) to the upright mask's class indices. Thread-safe."""


def compute_segmentation_input_size(image_sizes: Indices) -> tuple[int, int]:
    """Return the default (height, width) for images with the (width, height) rows `image_sizes`.

    Small images that all have the same size are not resized.
    """
    native_size, is_uniform = np.median(np.sqrt(image_sizes.prod(1))), (image_sizes == image_sizes[0]).all()
    if native_size <= _MAX_INPUT_SIZE and is_uniform and 8 <= image_sizes.min() <= image_sizes.max() <= 2048:
        return int(image_sizes[0, 1]), int(image_sizes[0, 0])
    return compute_input_size(min(native_size, _MAX_INPUT_SIZE), image_sizes)
