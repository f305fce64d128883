"""ONNX export by tracing, for convolutional classifiers and for networks that are only timed.

Tracing is over ten times faster than `export_to_onnx`, and gives a convolutional network the same latency.
"""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch._export.utils import _compiling_state_context
from torch.overrides import TorchFunctionMode

from nasmith.export.time_model import create_session

OPSET_VERSION = 20
DIVERGENT_OPERATORS = {"MatMul", "InstanceNormalization"}
"""Operators of transformers and implicit necks, whose traced graphs run up to 15% faster than the export."""


class _NonMaxSuppression(torch.autograd.Function):
    """ONNX's operator of that name. `forward` returns a placeholder with the right rank and dtype."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        return torch.zeros(1, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(graph: Any, *inputs: Any) -> Any:
        return graph.op("NonMaxSuppression", *inputs)


class _ExportSemanticsMode(TorchFunctionMode):
    """Translates the calls that the tracer handles differently from `torch.export`, or not at all."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.mT.__get__:  # type: ignore[attr-defined]
            return args[0].transpose(-1, -2)
        if str(func).startswith("onnx_symbolic.") and args[1] == "NonMaxSuppression":
            return _NonMaxSuppression.apply(*args[0])
        result = func(*args, **(kwargs or {}))
        if func in (Tensor.size, Tensor.shape.__get__):  # type: ignore[attr-defined]
            # Traced sizes are tensors, whose floor division is exported incorrectly for negative values.
            return int(result) if isinstance(result, Tensor | int) else torch.Size(map(int, result))
        return result


class _TracedNetwork(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Any:
        # With `torch.compiler.is_exporting()` true, an implicit neck takes every step, as in its export.
        with _compiling_state_context(), _ExportSemanticsMode():
            return self.network(images)


def trace_to_onnx(network: nn.Module, size: tuple[int, int], output_names: Sequence[str] = ()) -> bytes:
    """Return `network` as ONNX with the input `images`, for one image of `size` (height, width).

    With `output_names`, the batch is declared dynamic, although the graph may still assume one image.
    """
    dynamic_axes = {name: {0: "batch"} for name in ("images", *output_names)} if output_names else None
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            _TracedNetwork(network).eval(),
            (torch.rand(1, 3, *size),),
            buffer := io.BytesIO(),  # type: ignore[arg-type]
            input_names=["images"],
            output_names=output_names or None,
            dynamic_axes=dynamic_axes,
            opset_version=OPSET_VERSION,
            dynamo=False,
        )
    return buffer.getvalue()


def matches_export_latency(traced: bytes) -> bool:
    """Return whether the graph `traced`, from `trace_to_onnx`, has the latency of the network's export."""
    return DIVERGENT_OPERATORS.isdisjoint(node.op_type for node in onnx.load_from_string(traced).graph.node)


def trace_classifier(network: nn.Module, size: tuple[int, int], output_names: Sequence[str]) -> bytes | None:
    """Return a traced equivalent of `export_to_onnx`, or None if a test on another batch size shows none."""
    images = torch.rand(3, 3, *size, generator=torch.Generator().manual_seed(0))
    try:
        traced = trace_to_onnx(network, size, output_names)
        (actual,) = create_session(traced).run(None, {"images": images.numpy()})
    except Exception:  # the exporter and ONNX Runtime raise unrelated types for unsupported graphs
        return None
    with torch.no_grad():
        expected = network.eval()(images).numpy()
    is_equal = actual.shape == expected.shape and np.allclose(actual, expected, rtol=1e-3, atol=1e-3)
    return traced if is_equal and matches_export_latency(traced) else None
