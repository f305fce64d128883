"""Runs an exported model on image files. Does not import torch."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image

from nasmith.data import images
from nasmith.data.files import IMAGE_SUFFIXES, DataFile, scan_files
from nasmith.errors import DataError, SpecError
from nasmith.tasks.base import PredictionOptions
from nasmith.tasks.registry import TASKS
from nasmith.tasks.visualization import save_with_unique_name

MAX_BATCH_SIZE, MAX_BATCH_PIXELS = 32, 2**21


class ExportedModel:
    def __init__(self, directory: Path, stacks: int | None = None) -> None:
        """Load the export in `directory`. `stacks` selects an early exit of an anytime network."""
        if not (directory / "model.onnx").is_file() or not (directory / "metadata.json").is_file():
            raise DataError(f"{directory} is not an export: it needs model.onnx and metadata.json")
        self.metadata = json.loads((directory / "metadata.json").read_bytes())
        self.task = TASKS[self.metadata["task"]]
        self.classes: list[str] = self.metadata["classes"]
        self.size: tuple[int, int] = tuple(self.metadata["preprocessing"]["size"])
        exits = [entry["stacks"] for entry in self.metadata.get("exits", ())]
        if stacks and stacks not in exits:
            requirement = f"a value from 1 to {exits[-1]}" if exits else "a model trained with space.anytime"
            raise SpecError(f"stacks={stacks} is invalid: it requires {requirement}")
        path = directory / (f"model-{stacks}.onnx" if stacks in exits[:-1] else "model.onnx")
        self._session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(self, pixels: Any) -> Any:
        """Return the outputs for `pixels`, a float32 NHWC array with values from 0 to 1."""
        return self._session.run(None, {"images": pixels.transpose(0, 3, 1, 2)})

    def run_image(self, image: Image.Image) -> list[Any]:
        """Return the outputs for one RGB `image` of any size, without the batch dimension."""
        resized = image.resize(self.size[::-1], Image.Resampling.BICUBIC, reducing_gap=3)
        return [output[0] for output in self.run(np.asarray(resized, np.float32)[None] / 255)]


def predict_files(
    model: ExportedModel,
    paths: Sequence[Path],
    top: int = 3,
    *,
    min_score: float = 0.4,
    output_directory: Path | None = None,
) -> Iterator[dict[str, Any]]:
    """Yield the prediction, or the decoding error, for each image in the files and directories `paths`.

    A prediction lists the `top` classes, the boxes that score at least `min_score`, or the class areas.
    Coordinates are pixels of the upright image. Annotated copies are written to `output_directory`.
    """
    classes, size = model.classes, model.size
    white_level = model.metadata["preprocessing"]["white_of_deep_images"]
    options = PredictionOptions(classes, size, top, min_score)
    files = iter([entry for path in paths for entry in _list_images(path)])
    while batch := list(islice(files, max(1, min(MAX_BATCH_SIZE, MAX_BATCH_PIXELS // (size[0] * size[1]))))):
        rows: list[dict[str, Any]] = [{"image": name} for name, _ in batch]
        pixels = np.zeros((len(batch), *size, 3), np.float32)
        for row, target, (_, file) in zip(rows, pixels, batch, strict=True):
            try:
                target[:] = np.asarray(_decode_image(file, size[::-1], white_level)) / 255
            except images.BrokenImageError as error:
                row["error"] = str(error)
        for row, (_, file), *outputs in zip(rows, batch, *model.run(pixels), strict=True):
            if "error" not in row:
                original_size = images.read_geometry(file).upright_size
                row |= model.task.postprocess(outputs, original_size, options)
                load_image = partial(_decode_image, file, original_size, white_level)
                annotated = output_directory and model.task.draw_prediction(load_image, row, classes)
                if output_directory and annotated:
                    row["drawn"] = str(save_with_unique_name(annotated, output_directory, f"{file.stem}.jpg"))
                for name in [name for name, value in row.items() if isinstance(value, Image.Image)]:
                    image = row.pop(name)
                    if output_directory:
                        row[name] = str(save_with_unique_name(image, output_directory, f"{file.stem}.png"))
            yield row


def _decode_image(file: DataFile, size: tuple[int, int], white_level: float) -> Image.Image:
    """Return `file` as an upright RGB image of `size` (width, height)."""
    decoded = images.decode_image(images.read_image_bytes(file), size[::-1], white_level)
    return Image.frombytes("RGB", size, decoded.pixels)


def _list_images(path: Path) -> list[tuple[str, DataFile]]:
    if not (files := [file for file in scan_files(path) if file.suffix in IMAGE_SUFFIXES]):
        raise DataError(f"{path} contains no images")
    return [(str(path if path.is_file() else path / file.name), file) for file in files]
