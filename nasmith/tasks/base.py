"""The interface of a task: its metrics, data loader, training defaults, predictions and pseudo-labels."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from nasmith.errors import SpecError

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image

    from nasmith.data.dataset import Dataset, Split
    from nasmith.data.loaders import ImageLoader
    from nasmith.schemas.data import TaskName
    from nasmith.tasks.criterion import Criterion, CriterionContext
    from nasmith.tasks.defaults import TrainingDefaults

Arrays = Sequence[Any]
"""A model's outputs for one image: a NumPy array for each of the task's `output_names`."""
Size = tuple[int, int]
Prediction = dict[str, Any]
"""The JSON fields that `nasmith predict` prints for one image."""


class PredictionOptions(NamedTuple):
    classes: Sequence[str]
    input_size: Size
    """The network's (height, width)."""
    top: int = 3
    """The maximum number of classes to list."""
    min_score: float = 0.4
    """The lowest score of a box to keep."""


class Task(ABC):
    """The behavior that differs between tasks.

    Importing a task must not import torch, because the master and `nasmith predict` use it.
    """

    name: TaskName
    metrics: tuple[str, ...]
    """The metrics that a reward can use, the default first."""
    output_names: tuple[str, ...] = ("logits",)
    """The names of an exported model's outputs."""
    default_head: str
    """The entry point name of the head that follows a neck."""
    default_space = default_photo_space = "nas_fpn"
    default_cost = "macs"
    """The cost that charts use if the job has no limit."""
    first_read_path: int
    """The index of the finest supernet path that the head reads. The four paths have strides 4 to 32."""
    pyramid_defaults: TrainingDefaults
    """The training defaults for networks with a neck."""
    calibration_prior = (0.5, -0.15, 0.0)
    """Prior weights of a short run's metric, loss and log(parameters) in predicting a longer run's metric."""
    export_description: str
    """The start of the docstring of `model.py`."""
    count_label = "Images of"
    """What a split's `per_class` counts, as the start of a heading."""
    preview_size: int
    preview_count = 6
    has_spatial_labels = True
    """Whether labels refer to positions in the image, so that a teacher must not crop or pad its input."""
    min_class_count, max_class_count = 1, math.inf
    """The limits on the number of classes in a teacher's labels."""
    torchvision_module: str
    """The module that contains torchvision's models for this task."""
    transformers_class: str
    """The name of the auto class that loads Hugging Face models for this task."""

    def create_loader(self, dataset: Dataset, split: str, device: torch.device) -> ImageLoader:
        """Return the loader of `split`, which yields images with this task's targets on `device`."""
        from nasmith.data.loaders import ImageLoader

        return ImageLoader(dataset, split, device)

    def create_criterion(self, context: CriterionContext) -> Criterion:
        """Return the criterion for a network whose training outputs are those in `output_names`."""
        raise SpecError(f"a {self.name} space must subclass NeckSpace or override `create_criterion`")

    @abstractmethod
    def postprocess(self, outputs: Arrays, image_size: Size, options: PredictionOptions) -> Prediction:
        """Convert one image's ONNX `outputs` to a prediction. `image_size` is its upright (width, height).

        Images among the values are saved as PNG files, and replaced by their paths.
        """

    def draw_prediction(
        self, load_image: Callable[[], Image], prediction: Prediction, classes: Sequence[str]
    ) -> Image | None:
        """Return the loaded image with the prediction drawn on it, or None if the task draws nothing."""
        return None

    @abstractmethod
    def describe_prediction(self, prediction: Mapping[str, Any], top: int) -> str:
        """Return one line of text with at most `top` classes."""

    def caption_prediction(
        self, prediction: Prediction, split: Split, row: int, classes: Sequence[str]
    ) -> tuple[str, bool]:
        """Return a preview's caption, and whether the prediction for the split's `row` is wrong."""
        return "", False

    @abstractmethod
    def draw_labels(self, image: Image, split: Split, row: int, classes: Sequence[str]) -> tuple[Image, str]:
        """Return `image` with the labels of the split's `row` drawn on it, and a caption."""

    def normalize_outputs(self, outputs: Arrays, input_size: Size) -> Arrays:
        """Convert pixel coordinates in `outputs`, if any, to fractions of `input_size` (width, height)."""
        return outputs

    @abstractmethod
    def create_pseudo_labels(self, outputs: Arrays, image_size: Size, min_score: float) -> dict[str, Any]:
        """Convert a teacher's normalized `outputs` for one image to fields of an entry in `multitask.json`.

        Boxes and pixels with a confidence below `min_score` get no label. A mask is returned as an image of
        `image_size` (width, height).
        """
