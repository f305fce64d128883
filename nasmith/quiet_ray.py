"""Configures Ray to require a token, to make no outbound requests and, for one machine, to use loopback.

By default, a Ray head listens on the LAN, queries cloud metadata addresses and reports usage.
"""

import os
import shutil
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nasmith.errors import NasmithError
from nasmith.settings import load_or_create_secret
from nasmith.utils.process import GRACE_SECONDS

OBJECT_STORE_BYTES = 100 * 2**20
"""Only small messages pass through Ray. Its default would reserve 30% of the memory."""
TOKEN_FILE = "token"
_TEMP_PREFIX = "nasmith-"
_INIT_OPTIONS = {"address": "local", "dashboard_host": "127.0.0.1", "object_store_memory": OBJECT_STORE_BYTES}


@contextmanager
def quiet_ray(directory: Path, head: str | None = None) -> Iterator[dict[str, Any]]:
    """Permanently set this process's environment variables, and yield the arguments for `ray.init`.

    Enter this context before Ray is imported. `directory` stores Ray's token and a symlink to its logs. If
    `head` is the address of a cluster's head, Ray uses that cluster's token and listens on the network.
    """
    if "ray" in sys.modules:
        raise NasmithError("Ray was imported before quiet_ray could set its environment")
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    # A second process would delete the first one's sockets. A killed process releases the lock immediately.
    try:
        lock = FileLock(directory / "lock").acquire(timeout=GRACE_SECONDS)
    except Timeout as error:
        raise NasmithError(f"another controller or node is running on {directory.parent}") from error
    with lock:
        auth_environment = get_cluster_environment() if head else _get_local_environment(directory)
        # No setting disables the metadata queries, but Ray skips them if it finds this file in HOME.
        (directory / "ray_bootstrap_config.yaml").write_text("{}\n")
        temp_directory = _create_temp_directory(directory / "tmp")
        os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))  # the user's model caches
        # At Ray's default niceness of 15, a worker gets 3% of a core that any other process uses.
        os.environ.setdefault("RAY_worker_niceness", "0")
        os.environ.update(
            auth_environment,
            PYTHONUSERBASE=site.getuserbase(),
            HOME=str(directory),
            RAY_TMPDIR=str(temp_directory),
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL="disabled",
            RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
            RAY_ENABLE_RECORD_ACTOR_TASK_LOGGING="1",
        )
        if head:
            # gRPC's default resolver queries DNS even for names in /etc/hosts.
            os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
            yield {"address": head, "_temp_dir": str(temp_directory / "ray")}
        else:
            yield dict(_INIT_OPTIONS)
        # After a crash, the logs remain until the next start.
        shutil.rmtree(temp_directory, ignore_errors=True)


def get_cluster_environment() -> dict[str, str]:
    """Return Ray's environment variables for a cluster's token, with a path that does not depend on HOME."""
    mode = os.environ.get("RAY_AUTH_MODE") or "token"
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
    if mode.lower() != "token" or os.environ.get("RAY_AUTH_TOKEN"):
        return {"RAY_AUTH_MODE": mode}
    if not path.is_file():
        raise NasmithError(f"the Ray cluster's token is neither in RAY_AUTH_TOKEN nor in {path}")
    return {"RAY_AUTH_MODE": mode, "RAY_AUTH_TOKEN_PATH": str(path)}


def _get_local_environment(directory: Path) -> dict[str, str]:
    """Return the environment variables of a loopback-only Ray with its token in `directory`."""
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this selects 127.0.0.1
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": load_or_create_secret(directory / TOKEN_FILE),
    }


def _create_temp_directory(link: Path) -> Path:
    """Create a private directory with a path short enough for Ray's sockets, and point `link` to it.

    Deletes the previous target of `link`.
    """
    if link.is_symlink():
        if link.readlink().name.startswith(_TEMP_PREFIX):
            shutil.rmtree(link.readlink(), ignore_errors=True)
        link.unlink()
    temp_directory = Path(tempfile.mkdtemp(prefix=_TEMP_PREFIX, dir="/tmp"))
    link.symlink_to(temp_directory)
    return temp_directory
