"""The entry point of `nasmith backup` and `nasmith restore`."""

import argparse
import signal
import sys
from pathlib import Path

from sqlalchemy.exc import SQLAlchemyError

from nasmith.cli.output import escape_unprintable, print_json, print_stderr, print_stdout
from nasmith.errors import NasmithError
from nasmith.settings import Settings
from nasmith_master.backup.create import create_backup
from nasmith_master.backup.files import MANIFEST_FILE
from nasmith_master.backup.manifest import Manifest
from nasmith_master.backup.restore import restore_backup
from nasmith_master.backup.snapshot import describe_url
from nasmith_master.storage.engine import describe_error, get_database_url


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["backup", "restore"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--yes", action="store_true")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args(arguments)
    try:
        settings = Settings.load()
        if settings.url:
            raise NasmithError(
                f"NASMITH_URL is {settings.url}, but a {args.command} works on the master's local files; "
                "run it on the master's machine, with NASMITH_URL unset"
            )
        if args.command == "backup":
            _run_backup(settings, args.directory, as_json=args.json)
        else:
            _run_restore(settings, args.directory, is_confirmed=args.yes, as_json=args.json)
    except (NasmithError, SQLAlchemyError, OSError) as error:
        prefix = "" if isinstance(error, NasmithError) else f"the {args.command} failed: "
        sys.exit(f"error: {prefix}{escape_unprintable(describe_error(error))}")
    except KeyboardInterrupt:
        print_stderr(f"the {args.command} was interrupted; run it again")
        sys.exit(130)


def _run_backup(settings: Settings, directory: Path, *, as_json: bool) -> None:
    manifest = create_backup(settings, directory)
    if as_json:
        print_json(_summarize_backup(directory, manifest))
    else:
        print_stdout(f"backed up {settings.home} to {directory} and verified it ({_format_counts(manifest)})")


def _run_restore(settings: Settings, directory: Path, *, is_confirmed: bool, as_json: bool) -> None:
    def confirm_restore(manifest: Manifest) -> None:
        if is_confirmed:
            return
        print_stderr(
            f"Replace {describe_url(get_database_url(settings))} and the models and uploads in "
            f"{settings.home} with the backup of {manifest.created_at.astimezone():%Y-%m-%d %H:%M} "
            f"({_format_counts(manifest)})? [y/N]"
        )
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise NasmithError("nothing was restored; answer y, or pass --yes")

    manifest, replaced, schema = restore_backup(settings, directory, confirm_restore)
    if as_json:
        locations = {"replaced_directory": replaced and str(replaced), "replaced_schema": schema}
        print_json(_summarize_backup(directory, manifest) | locations)
        return
    print_stdout(f"restored {directory} to {settings.home} ({_format_counts(manifest)})")
    if replaced:
        is_backup = (replaced / MANIFEST_FILE).exists()
        print_stdout(
            f"the replaced state is in {replaced}" + ("; restore that to undo this" if is_backup else "")
        )
    if schema:
        print_stdout(f"the replaced tables are in the schema {schema}")


def _summarize_backup(directory: Path, manifest: Manifest) -> dict[str, object]:
    return {
        "directory": str(directory),
        "created_at": manifest.created_at.isoformat(),
        "job_count": manifest.job_count,
        "file_count": len(manifest.checksums),
    }


def _format_counts(manifest: Manifest) -> str:
    return f"jobs: {manifest.job_count:,}, files: {len(manifest.checksums):,}"


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the staging directory is removed
    main(sys.argv[1:])
