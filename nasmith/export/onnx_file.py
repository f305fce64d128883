"""ONNX export."""

import logging
import warnings
from collections.abc import Sequence

import torch
from torch import nn


def export_to_onnx(network: nn.Module, size: tuple[int, int], output_names: Sequence[str]) -> bytes:
    """Return `network` as ONNX, with the input `images` of `size` (height, width) and a dynamic batch."""
    for name in ("torch.onnx", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network.eval(),
            (torch.rand(2, 3, *size),),  # a batch of 1 would be exported as a constant dimension
            input_names=["images"],
            output_names=output_names,
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program
    model = program.model_proto
    for node in model.graph.node:
        node.ClearField("metadata_props")  # stack traces, which contain the worker's paths
    return bytes(model.SerializeToString())
