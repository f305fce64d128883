"""The command line. Commands import their dependencies when they run, so that `--help` is fast."""

import sys

from typer import Typer

from nasmith.cli import backup, data, inspect, jobs, models, proxy, search, serve
from nasmith.cli.output import escape_unprintable
from nasmith.errors import NasmithError

DESCRIPTION = "Neural architecture search for vision."

app = Typer(help=DESCRIPTION, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for module in (search, models, jobs, inspect, data, proxy, serve, backup):
    app.add_typer(module.app)


def main() -> None:
    # httpx imports its own command line if it can, which takes a seventh of a short command's time.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    try:
        app(prog_name="nasmith")
    except NasmithError as error:
        sys.exit(f"error: {escape_unprintable(str(error))}")
