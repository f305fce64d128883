"""Serialization of named tensors."""

from collections.abc import Mapping

import safetensors.torch
from torch import Tensor


def serialize_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    """Return `tensors`, from any device and in any memory format, as the content of a safetensors file."""
    return safetensors.torch.save({name: value.cpu().contiguous() for name, value in tensors.items()})
