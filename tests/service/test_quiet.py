import ipaddress
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import require_dependency

UNSHARE = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]


@pytest.mark.cluster
def test_service_listens_only_on_loopback_and_sends_nothing(tmp_path, digits):
    is_supported = (
        shutil.which("unshare") and shutil.which("ip") and subprocess.run([*UNSHARE, "true"]).returncode == 0
    )
    require_dependency(is_supported, "Linux network namespaces and `ip`")
    command = [*UNSHARE, sys.executable, "-m", "tests.service.in_namespace", tmp_path, digits]
    env = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    report = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2], env=env))
    addresses = [ipaddress.ip_address(address.removeprefix("::ffff:")) for address in report["listening"]]
    assert report["state"] == "completed"
    assert len(addresses) > 5 and all(address.is_loopback for address in addresses), report
    assert (report["sent"], report["sent_by_control"]) == (0, 1)
