"""The service's health, status and installed plug-ins."""

import inspect
from importlib.metadata import version

from fastapi import APIRouter

from nasmith import plugins
from nasmith.schemas.fields import Page
from nasmith.schemas.service import PluginInfo, Status
from nasmith_master.routes.dependencies import ALLOW_WORKERS, MasterDep

router = APIRouter(tags=["service"])


@router.get("/healthz")
async def check_health() -> dict[str, str]:
    """Report that the service is running. This is the only route that needs no token."""
    return {"status": "ok"}


@router.get("/v1/status", openapi_extra=ALLOW_WORKERS)
def get_status(master: MasterDep) -> Status:
    """Return the service's version, data roots and worker pool."""
    return Status(version=version("nasmith"), data_roots=list(map(str, master.data_roots)), pool=master.pool)


@router.get("/v1/spaces")
def list_spaces() -> Page[PluginInfo]:
    """List the installed search spaces with their settings."""
    return Page(items=[_describe_plugin("space", name) for name in plugins.list_installed("space")])


@router.get("/v1/agents")
def list_agents() -> Page[PluginInfo]:
    """List the installed agents with their settings."""
    return Page(items=[_describe_plugin("agent", name) for name in plugins.list_installed("agent")])


def _describe_plugin(plugin_type: plugins.PluginType, name: str) -> PluginInfo:
    plugin_class = plugins.load_class(plugin_type, name)
    return PluginInfo(
        name=name,
        summary=(inspect.getdoc(plugin_class) or "").partition("\n")[0],
        settings=plugin_class.config_type.model_json_schema(),
        named=list(plugin_class.named) if plugin_type == "space" else [],
    )
