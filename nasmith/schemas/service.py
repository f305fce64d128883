"""The service's status, catalog and error responses."""

from typing import Any, Literal

from pydantic import Field

from nasmith.config import Schema
from nasmith.schemas.worker import PoolInfo


class Status(Schema):
    version: str
    data_roots: list[str]
    """The directories that jobs may read."""
    pool: PoolInfo | None
    """The worker pool. It is null while no controller is connected."""


class PluginInfo(Schema):
    name: str
    summary: str
    settings: dict[str, Any]
    """The JSON schema of the plug-in's settings."""
    named: list[str] = Field([])
    """The names of a space's published architectures."""


class ErrorResponse(Schema):
    detail: str
    """The cause of the error."""


class DatasetInfo(Schema):
    name: str
    source: Literal["public", "upload"]
