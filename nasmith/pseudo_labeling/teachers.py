"""Loads exported nasmith models, torchvision models and Hugging Face models behind one interface."""

from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from nasmith.errors import NasmithError, SpecError, format_exception
from nasmith.export.inference import ExportedModel
from nasmith.schemas.data import TaskName
from nasmith.tasks.registry import TASKS


class Teacher(NamedTuple):
    name: str
    task: TaskName
    classes: list[str]
    run: Callable[[Image.Image], Sequence[Any]]
    """Returns an array for each of the task's `output_names`, for one image. Coordinates are normalized."""


def load_teacher(name: str) -> Teacher:
    """Load the teacher `name`: `torchvision:MODEL`, `hf:REPOSITORY_OR_DIRECTORY`, or an export directory."""
    scheme, _, model_name = name.partition(":")
    if not (load := {"torchvision": _load_torchvision, "hf": _load_hugging_face}.get(scheme.lower())):
        return _load_export(Path(name).expanduser())
    try:
        return load(model_name)._replace(name=name)
    except NasmithError:
        raise
    except Exception as error:
        raise NasmithError(f"cannot load the teacher {name}: {format_exception(error):.300}") from error


def _load_export(directory: Path) -> Teacher:
    model = ExportedModel(directory)

    def run_model(image: Image.Image) -> Sequence[Any]:
        return model.task.normalize_outputs(model.run_image(image), model.size[::-1])

    name = f"nasmith job {model.metadata.get('job', directory.name)}"
    return Teacher(name, model.task.name, model.classes, run_model)


def _load_torchvision(name: str) -> Teacher:
    import torch
    from torchvision import models

    weights = models.get_model_weights(name).DEFAULT
    tasks = {import_module(task.torchvision_module): task for task in TASKS.values()}
    task = next((task for module, task in tasks.items() if name in models.list_models(module)), None)
    if task is None:
        raise SpecError(f"the torchvision model {name} is for none of the tasks {', '.join(TASKS)}")
    model, preprocess = models.get_model(name, weights=weights).eval(), weights.transforms()

    @torch.no_grad()
    def run_model(image: Image.Image) -> Sequence[Any]:
        # A model returns a batch of logits, a dictionary with that batch, or a dictionary for each image.
        outputs = model(preprocess(image)[None])
        (output,) = outputs["out"] if isinstance(outputs, dict) else outputs
        tensors = [output[key] for key in task.output_names] if isinstance(output, dict) else [output]
        return task.normalize_outputs([tensor.numpy() for tensor in tensors], image.size)

    return Teacher(name, task.name, list(weights.meta["categories"]), run_model)


def _load_hugging_face(name: str) -> Teacher:
    import torch

    try:
        import transformers
    except ImportError as error:
        raise NasmithError("Hugging Face teachers need `pip install 'nasmith[teachers]'`") from error
    config = _load_pretrained(transformers.AutoConfig, name)
    tasks = {task.transformers_class.removeprefix("AutoModel"): task for task in TASKS.values()}
    architectures = " ".join(config.architectures or ())
    task = next((task for suffix, task in tasks.items() if suffix in architectures), None)
    if task is None:
        raise SpecError(f"{name} has no architecture whose name contains one of {', '.join(tasks)}")
    model = _load_pretrained(getattr(transformers, task.transformers_class), name).eval()
    processor = _load_pretrained(transformers.AutoImageProcessor, name)

    @torch.no_grad()
    def run_model(image: Image.Image) -> Sequence[Any]:
        inputs = processor(images=image, return_tensors="pt")
        if task.has_spatial_labels:
            # The outputs must span exactly the whole image. It is therefore resized to the input size that
            # the processor chose, instead of using the processor's resizing, cropping and padding.
            resized = image.resize(inputs["pixel_values"].shape[:-3:-1], Image.Resampling.BILINEAR)
            inputs = processor(
                images=resized, do_resize=False, do_center_crop=False, do_pad=False, return_tensors="pt"
            )
        outputs = model(**inputs)
        if "boxes" not in task.output_names:
            return [outputs.logits[0].float().numpy()]
        (detections,) = processor.post_process_object_detection(outputs, threshold=0)
        return [detections[key].numpy() for key in task.output_names]

    names = config.id2label or {}
    return Teacher(name, task.name, [names.get(i, str(i)) for i in range(max(names) + 1)], run_model)


def _load_pretrained(auto_class: Any, name: str) -> Any:
    """Load `name` with `auto_class`, making a network request only if its files are not cached."""
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False, local_files_only=True)
    except OSError:
        return auto_class.from_pretrained(name, trust_remote_code=False)
