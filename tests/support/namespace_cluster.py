"""The services of docker/compose.yaml as plain processes, each on its own simulated host. Requires root.

A host is a network namespace and a small private file system at /srv. All hosts are inside an outer network
and PID namespace, which has no external route and kills every process when it exits.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil
import yaml

from nasmith.client.user import Client
from nasmith.errors import NasmithError
from tests.support.postgres import Postgres

ROOT = Path(__file__).parents[2]
# The peer of the veth pair has no address, so packets are dropped. The static neighbor entry skips ARP, so
# that each packet is sent, and counted, immediately.
NULL_ROUTE_COMMANDS = """
link set lo up
link add out type veth peer name end
link set out addrgenmode none
link set end addrgenmode none
address add 192.0.2.2/24 dev out
link set end up
link set out up
neighbour add 192.0.2.1 lladdr 02:00:00:00:00:01 dev out
route add default via 192.0.2.1
"""
DISK_SIZE = "400m"
_NAMESPACE_VARIABLE = "INSIDE_TEST_NAMESPACE"
T = TypeVar("T")


def enter_namespaces() -> None:
    """Re-execute this program inside new namespaces, unless it already runs there."""
    if not os.environ.get(_NAMESPACE_VARIABLE):
        unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
        init = ["sh", "-c", '"$@"; exit $?', "sh"]  # reaps orphaned processes
        os.execvpe(
            "unshare",
            [*unshare, *init, sys.executable, *sys.orig_argv[1:]],
            {**os.environ, _NAMESPACE_VARIABLE: "1"},
        )


def wait_until(condition: Callable[[], T | None], timeout: float = 240) -> T:
    """Poll `condition`, ignoring service errors, and return its first true value within `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(NasmithError):
            if value := condition():
                return value
        time.sleep(0.2)
    raise TimeoutError(f"timed out after {timeout} s")


class NamespaceCluster:
    def __init__(
        self, log_directory: Path, workers: int = 2, settings: Mapping[str, str] | None = None
    ) -> None:
        """Create the hosts. `settings` are environment variables that override each service's."""
        assert os.environ.get(_NAMESPACE_VARIABLE), "call enter_namespaces() first"
        output = subprocess.check_output([sys.executable, "-m", "nasmith", "secrets"], text=True)
        self.secrets = dict(line.split("=") for line in output.split())
        compose = (ROOT / "docker/compose.yaml").read_text()
        services = yaml.safe_load(re.sub(r"\$\{(\w+):\?[^}]*}", lambda m: self.secrets[m[1]], compose))[
            "services"
        ]
        self.workers = [f"worker{index}" for index in range(workers)]
        self._services: dict[str, Any] = dict.fromkeys(self.workers, services.pop("worker")) | services
        self._log_directory, self._settings = log_directory, {"NASMITH_CPUS": "1", **(settings or {})}
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        self._lock = threading.Lock()
        self._create_hosts()
        database = self._services["postgres"]["environment"]
        self.postgres = Postgres(
            self.disk("postgres"),
            database["POSTGRES_USER"],
            database["POSTGRES_PASSWORD"],
            _get_exec_prefix("postgres"),
        )
        self.postgres.start("*")
        self.client = Client("http://master:8470", self.secrets["token"], retry_timeout=5)
        threading.Thread(target=self._restart_exited_services, daemon=True).start()

    def disk(self, host: str) -> Path:
        """Return the directory that `host` sees as /srv."""
        return Path("/run/disks", host)

    def start(self, *hosts: str) -> None:
        for host in hosts:
            service = self._services[host]
            inherited = {
                name: value for name, value in os.environ.items() if not name.startswith(("NASMITH_", "RAY_"))
            }
            env = {**inherited, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
            mount = f'mount --bind {self.disk(host)} /srv && mount -t tmpfs none /run/disks && exec "$@"'
            with self._lock, (self._log_directory / f"{host}.log").open("ab") as log:
                self._running[host] = subprocess.Popen(
                    [*_get_exec_prefix(host), "sh", "-c", mount, "sh", *map(str, service["command"])],
                    env=env | service["environment"] | self._settings,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )

    def processes(self, host: str, substring: str = "") -> list[psutil.Process]:
        matches = []
        for pid in subprocess.check_output(["ip", "netns", "pids", host]).split():
            with suppress(psutil.Error):
                if substring in " ".join((process := psutil.Process(int(pid))).cmdline()):
                    matches.append(process)
        return matches

    def kill(self, host: str, substring: str = "") -> int:
        """Send SIGKILL to the processes on `host` whose command contains `substring`. Return their count."""
        processes = self.processes(host, substring)
        for process in processes:
            with suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        return len(processes)

    def set_link_state(self, host: str, state: str) -> None:
        """Set the network link of `host` to `state`, which is `up` or `down`."""
        _run_ip_commands(f"link set dev {host} {state}")

    @contextmanager
    def fill_disk(self, host: str) -> Iterator[None]:
        with (path := self.disk(host) / "filler").open("wb") as filler:
            while free := shutil.disk_usage(path).free:
                with suppress(OSError):
                    os.posix_fallocate(filler.fileno(), path.stat().st_size, free)
        try:
            yield
        finally:
            path.unlink()

    def count_external_packets(self) -> dict[str, int]:
        """Return the number of packets that each host sent to addresses outside the cluster."""
        command = ["-json", "-statistics", "link", "show", "out"]
        links = {host: subprocess.check_output(["ip", "-n", host, *command]) for host in self._services}
        return {host: json.loads(link)[0]["stats64"]["tx"]["packets"] for host, link in links.items()}

    def _create_hosts(self) -> None:
        subprocess.run(["mount", "-t", "tmpfs", "none", "/run"], check=True)
        _run_ip_commands(
            "link set lo up\nlink add lan type bridge\naddress add 10.77.0.1/24 dev lan\nlink set lan up"
        )
        names = [f"127.0.0.1 localhost {os.uname().nodename}"]
        for index, host in enumerate(self._services, 2):
            _run_ip_commands(f"netns add {host}\nlink add name {host} type veth peer name eth netns {host}")
            _run_ip_commands(f"link set dev {host} master lan up")
            _run_ip_commands(
                f"{NULL_ROUTE_COMMANDS}address add 10.77.0.{index}/24 dev eth\nlink set eth up", "-n", host
            )
            names.append(f"10.77.0.{index} {host}")
            self.disk(host).mkdir(parents=True)
            subprocess.run(
                ["mount", "-t", "tmpfs", "-o", f"size={DISK_SIZE}", "none", self.disk(host)], check=True
            )
        Path("/run/hosts").write_text("\n".join(names) + "\n")
        subprocess.run(["mount", "--bind", "/run/hosts", "/etc/hosts"], check=True)

    def _restart_exited_services(self) -> None:
        """Restart services that have exited, like the `restart` policy of Docker Compose."""
        while True:
            time.sleep(0.5)
            with self._lock:
                exited_hosts = [host for host, process in self._running.items() if process.poll() is not None]
            for host in exited_hosts:
                self.kill(host)
                self.start(host)


def _get_exec_prefix(host: str) -> list[str]:
    return ["ip", "netns", "exec", host]


def _run_ip_commands(commands: str, *options: str) -> None:
    subprocess.run(["ip", *options, "-batch", "-"], input=commands, text=True, check=True)
