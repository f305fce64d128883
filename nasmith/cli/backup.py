"""Commands that back up and restore the service's state."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from nasmith.cli import options

app = Typer()


@app.command("backup")
def create_backup(
    directory: Annotated[Path, Argument(metavar="DIR", help="A new or empty directory.")],
    as_json: options.Json = False,
) -> None:
    """Copy the database, trained models and uploads, and verify the copy. The service may be running."""
    _exec_backup_module("backup", directory, json=as_json)


@app.command("restore")
def restore_backup(
    directory: Annotated[Path, Argument(metavar="DIR", help="A directory that `nasmith backup` wrote.")],
    yes: Annotated[bool, Option("--yes", help="Do not ask for confirmation.")] = False,
    as_json: options.Json = False,
) -> None:
    """Replace the database, trained models and uploads with a backup, and keep the replaced ones."""
    _exec_backup_module("restore", directory, json=as_json, yes=yes)


def _exec_backup_module(command: str, directory: Path, **flags: bool) -> None:
    """Replace this process with `nasmith_master.backup`, which the library may not import."""
    arguments = [command, os.path.realpath(directory), *(f"--{name}" for name in flags if flags[name])]
    os.execv(sys.executable, [sys.executable, "-P", "-m", "nasmith_master.backup", *arguments])
