"""Runs the real command line and the real service."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import psutil

from nasmith.client.user import Client
from nasmith.settings import Settings

FAST_PROXY = {"images": 64, "epochs": 1, "val_images": 20, "space": {"width": 4, "repeats": 1}}
SEARCH_ONLY = {"final": False, "halving": {"levels": 1}}
FAST_SEARCH_OPTIONS = [
    "--no-final",
    "--set=halving.levels=1",
    *(f"--set=proxy.{key}={value}" for key, value in FAST_PROXY.items()),
]
ENDLESS_PROXY = {**FAST_PROXY, "epochs": 100_000}


def wait_until(condition, timeout=120):
    """Poll `condition` and return its first true value. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed stdout after {timeout} s"
        time.sleep(0.05)
    return value


def start_cli(home, *args, env=None, **options):
    env = {**os.environ, "NASMITH_HOME": str(home), "NASMITH_CPUS": "2", "NASMITH_GPUS": "0", **(env or {})}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    command = [sys.executable, "-m", "nasmith", *map(str, args)]
    return subprocess.Popen(command, env=env, text=True, start_new_session=True, **options)


def run_cli(home, *args, **options):
    """Run a command and return its stdout (parsed, with `--json`), stderr and exit code."""
    process = start_cli(home, *args, **options)
    stdout, stderr = process.communicate()
    return json.loads(stdout) if "--json" in args and stdout else stdout, stderr, process.returncode


def have_exited(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(is_alive, processes))


class ServiceProcess:
    def __init__(self, home, *args, env=None):
        self.home = home
        self.process = start_cli(home, "serve", "--port", "0", *args, env=env, stderr=None)
        self.url = re.search(r"http://\S+", self.process.stdout.readline())[0]
        self.link = re.search(r"http://\S+", self.process.stdout.readline())[0]
        self.client = Client(self.url, Settings(home=home).get_token())

    def read_banner(self):
        """Return the lines that `serve` prints once its workers are ready."""
        return self.process.stdout.readline() + self.process.stdout.readline()

    def find_processes(self, substring=""):
        def is_match(process):
            try:
                return substring in " ".join(process.cmdline())
            except psutil.NoSuchProcess:
                return False

        return [p for p in psutil.Process(self.process.pid).children(recursive=True) if is_match(p)]

    def stop(self, signal_number=signal.SIGINT):
        """Send `signal_number` to the service and wait until all its processes have exited."""
        processes = self.find_processes()
        self.client.close()
        self.process.send_signal(signal_number)
        self.process.communicate()
        wait_until(lambda: have_exited(processes))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.stop()
