import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"


@pytest.mark.cluster  # it needs a package index, which `make test` does not
def test_cli_works_with_the_lowest_declared_typer(tmp_path):
    """pip pairs that version with the newest click that it allows, as it does for a user."""
    dependencies = tomllib.loads(PYPROJECT.read_text())["project"]["dependencies"]
    (version,) = (entry.removeprefix("typer>=") for entry in dependencies if entry.startswith("typer>="))
    pip_arguments = ["install", "--quiet", "--no-compile", f"--target={tmp_path}", f"typer=={version}"]
    subprocess.run([sys.executable, "-m", "pip", *pip_arguments], check=True)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    for arguments, expected_code, expected_text in [
        (["--help"], 0, "Commands"),
        (["search", "--help"], 0, "DATA_OR_JOB_FILE"),
        (["inspect", "nsc"], 2, "Missing argument"),
        (["inspect", "nsc", "residual", "--set", "width=8"], 0, "width=8"),
    ]:
        command = [sys.executable, "-m", "nasmith", *arguments]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == expected_code, result.stderr
        assert expected_text in result.stdout + result.stderr
