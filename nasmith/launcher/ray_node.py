"""Makes this machine a node of a Ray cluster."""

import itertools
import logging
import os
import re
import socket
import time
from collections.abc import Mapping
from ipaddress import ip_address
from typing import Any

from nasmith.errors import NasmithError
from nasmith.launcher.service import ChildProcess
from nasmith.quiet_ray import OBJECT_STORE_BYTES
from nasmith.settings import Settings

log = logging.getLogger(__name__)

RAY_PORT = 6379
ATTEMPTS_PER_WARNING = 30


def parse_head_address(text: str) -> str:
    """Validate the address `text`, and return it as `host:port`. The port defaults to `RAY_PORT`."""
    match = re.fullmatch(r"(\w[\w.-]*)(?::([0-9]{1,5}))?", text.strip())
    if not match or not 0 < int(match[2] or RAY_PORT) < 2**16:
        raise NasmithError(f"{text!r} is not the address of a Ray head, such as 10.0.0.5:{RAY_PORT}")
    return f"{match[1]}:{match[2] or RAY_PORT}"


def wait_for_head(address: str) -> None:
    """Block until `address` accepts a TCP connection, so that machines can start in any order."""
    host, _, port = address.partition(":")
    for attempt in itertools.count():
        try:
            socket.create_connection((host, int(port)), timeout=5).close()
            return
        except OSError as error:
            if attempt % ATTEMPTS_PER_WARNING == 0:
                log.warning("waiting for the Ray head at %s: %s", address, error)
        time.sleep(1)


def start_node(
    settings: Settings, options: Mapping[str, Any], *, head: bool = False, dashboard: bool = False
) -> ChildProcess:
    """Start a Ray node, or the head if `head`. `options` are those that `quiet_ray` yields."""
    host, _, port = options["address"].partition(":")
    flags = {
        "temp-dir": options["_temp_dir"],
        "object-store-memory": OBJECT_STORE_BYTES,
        "log-color": "false",
        "num-cpus": settings.cpus,
        "num-gpus": settings.gpus,
    }
    if head:
        flags |= {
            "node-ip-address": _resolve_local_address(host),
            "port": port,
            "dashboard-host": "127.0.0.1",
        }
        flags["include-dashboard"] = dashboard
    else:
        flags["address"] = options["address"]
    if settings.cpus == 0 and not head:  # avoids port conflicts with a worker node on the same machine
        flags |= {"dashboard-agent-listen-port": 0, "min-worker-port": 0, "max-worker-port": 0}
    arguments = [f"--{name}={value}" for name, value in flags.items() if value is not None]
    # Workers inherit this environment, in which HOME is no longer the user's.
    env = {**os.environ, "NASMITH_HOME": str(settings.home)}
    return ChildProcess(["nasmith_controller.node", *arguments, *["--head"] * head], env)


def _resolve_local_address(host: str) -> str:
    """Return the IP address of `host`, which must be a non-loopback address of this machine."""
    try:
        with socket.create_server((host, 0)) as listener:
            address = ip_address(listener.getsockname()[0])
    except OSError as error:
        raise NasmithError(f"{host} is not an address of this machine, so it cannot be the head") from error
    if address.is_loopback or address.is_unspecified:  # Ray would substitute another address
        raise NasmithError(f"name the head by the address that the nodes reach it at, not by {address}")
    return str(address)
