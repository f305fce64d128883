"""Writes the files of an export to one zip archive."""

import io
import json
import zipfile
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from nasmith.export import time_model
from nasmith.export.onnx_file import export_to_onnx
from nasmith.export.traced_onnx import trace_classifier
from nasmith.models.normalization import NormalizedModel
from nasmith.schemas.data import DataSummary, Input
from nasmith.space import Encoding, Space
from nasmith.utils.source_bundler import bundle_definitions, join_sources
from nasmith.utils.tensors import serialize_tensors

Files = dict[str, str | bytes]

_DOCSTRING = '''"""{task.export_description}

Exported by nasmith. This file does not depend on nasmith.

    {outputs} = load()(images)

`images` is float32, N x 3 x {size[0]} x {size[1]}, RGB from 0 to 1. metadata.json gives the preprocessing.
"""

'''
_MODEL_LOADER = '''
from pathlib import Path

CLASSES = {classes!r}


def load(path=Path(__file__).with_name("model.safetensors")):
    """Return the trained model, ready for inference."""
    from safetensors.torch import load_file

    model = NormalizedModel(Network(), {mean}, {std})
    model.load_state_dict(load_file(path))
    return model.eval()
'''


class ExportContext(NamedTuple):
    space: Space[Any]
    encoding: Encoding
    network: nn.Module
    input: Input
    data: DataSummary
    metadata: Mapping[str, Any]
    """Additional entries for `metadata.json`."""


def create_archive(context: ExportContext) -> bytes:
    """Return a zip archive with the files of every format."""
    network = context.space.build(context.encoding).eval()  # without the layers that accelerate training
    network.load_state_dict(context.network.state_dict())
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for create_files in FORMATS:
            for name, content in create_files(context._replace(network=network)).items():
                archive.writestr(name, content)
    return buffer.getvalue()


def _create_pytorch_files(context: ExportContext) -> Files:
    space, encoding, network, (size, mean, std), data, _ = context
    files: Files = {"model.safetensors": serialize_tensors(NormalizedModel(network, mean, std).state_dict())}
    if source := space.source(encoding):
        docstring = _DOCSTRING.format(task=space.task, outputs=", ".join(space.task.output_names), size=size)
        loader = _MODEL_LOADER.format(classes=data.classes, mean=mean, std=std)
        files["model.py"] = docstring + join_sources(source, bundle_definitions(NormalizedModel), loader)
    return {**files, **space.create_extra_files(network, encoding)}


def _create_onnx_files(context: ExportContext) -> Files:
    space, encoding, network, (size, mean, std), *_ = context
    files: Files = {"time_model.py": Path(time_model.__file__).read_bytes()}
    for stacks in (None, *sorted(space.get_exit_costs(encoding))[:-1]):
        model = NormalizedModel(space.wrap_for_onnx(network, encoding, stacks), mean, std)
        name = f"model-{stacks}.onnx" if stacks else "model.onnx"
        traced = (
            None if space.task.has_spatial_labels else trace_classifier(model, size, space.task.output_names)
        )
        files[name] = traced or export_to_onnx(model, size, space.task.output_names)
    return files


def _create_metadata_file(context: ExportContext) -> Files:
    data, input_spec = context.data, context.input
    steps = ["turn upright by EXIF", "convert to RGB", "resize whole (bicubic, antialiased)", "divide by 255"]
    metadata = {
        "task": data.task,
        "classes": data.classes,
        **({"model_labelled_by": data.model_labelled_by} if data.model_labelled_by else {}),
        "preprocessing": {
            "size": input_spec.size,
            "steps": steps,
            "layout": "float32 NCHW",
            "white_of_deep_images": data.white,
            "normalised_inside": {"mean": input_spec.mean, "std": input_spec.std},
        },
        "encoding": context.encoding,
        "duplicates_excluded": data.splits[data.held_out_split].duplicates,
        **context.metadata,
        "versions": {name: version(name) for name in ("nasmith", "torch", "timm", "onnx")},
    }
    return {"metadata.json": json.dumps(metadata, indent=2)}


FORMATS = (_create_pytorch_files, _create_onnx_files, _create_metadata_file)
