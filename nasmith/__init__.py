"""Neural architecture search for vision."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nasmith.client.user import Client
    from nasmith.errors import NasmithError
    from nasmith.launcher.connect import connect
    from nasmith.schemas.job_spec import JobSpec

__all__ = ["Client", "JobSpec", "NasmithError", "connect"]

# ONNX Runtime and huggingface_hub send telemetry unless these are set before anything imports them.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

_MODULE_BY_NAME = {
    "Client": "client.user",
    "JobSpec": "schemas.job_spec",
    "NasmithError": "errors",
    "connect": "launcher.connect",
}


def __getattr__(name: str) -> Any:
    """Import the public object `name` on first access, so that importing `nasmith` is fast."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'nasmith' has no attribute {name!r}")
    return getattr(import_module(f"nasmith.{_MODULE_BY_NAME[name]}"), name)
