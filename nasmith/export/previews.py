"""Preview images for the web pages, annotated with their labels or with a model's predictions."""

import base64
import io
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from PIL import Image

from nasmith.data.dataset import Dataset
from nasmith.export.inference import ExportedModel
from nasmith.schemas.worker import Sample
from nasmith.tasks.base import PredictionOptions, Task
from nasmith.tasks.registry import TASKS


def create_label_previews(dataset: Dataset) -> list[Sample]:
    """Return the first training images, at the networks' input size, with the labels of each task."""
    split, previews = dataset.splits["train"], []
    for name, summary in dataset.summary.tasks.items():
        task = TASKS[name]
        for index in range(min(len(split), task.preview_count)):
            image = _resize_for_preview(split.images[index], task)
            image, caption = task.draw_labels(image, split, index, summary.classes)
            previews.append(_create_sample(image, name, caption))
    return previews


def create_prediction_previews(dataset: Dataset, archive: bytes) -> list[Sample]:
    """Return the first validation images with the predictions of the ONNX model in the export `archive`."""
    with tempfile.TemporaryDirectory() as directory:
        zipfile.ZipFile(io.BytesIO(archive)).extractall(directory, ["model.onnx", "metadata.json"])
        model = ExportedModel(Path(directory))
    split, task, previews = dataset.splits["val"], model.task, []
    options = PredictionOptions(model.classes, model.size)
    for index, pixels in enumerate(split.images[: task.preview_count]):
        image = _resize_for_preview(pixels, task)
        prediction = task.postprocess(model.run_image(Image.fromarray(pixels)), image.size, options)
        caption, wrong = task.caption_prediction(prediction, split, index, model.classes)
        image = task.draw_prediction(image.copy, prediction, model.classes) or image
        previews.append(_create_sample(image, task.name, caption, wrong=wrong))
    return previews


def _resize_for_preview(pixels: Any, task: Task) -> Image.Image:
    image = Image.fromarray(pixels)
    scale = task.preview_size / max(image.size)
    return image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))


def _create_sample(image: Image.Image, task: str, caption: str, **fields: Any) -> Sample:
    image.save(buffer := io.BytesIO(), "JPEG", quality=85)
    jpeg = base64.b64encode(buffer.getvalue()).decode()
    return Sample(jpeg=jpeg, task=task, caption=caption[:200], **fields)
