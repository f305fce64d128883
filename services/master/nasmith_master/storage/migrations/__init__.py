"""Migrates a database to the current schema."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection

from nasmith.errors import NasmithError


def upgrade_schema(connection: Connection, revision: str = "head") -> None:
    """Migrate the database to `revision`. Raises `NasmithError` if its current revision is unknown."""
    validate_revision(get_revision(connection))
    command.upgrade(_create_config(connection), revision)


def get_revision(connection: Connection) -> str | None:
    """Return the schema revision, or None if the database has no schema."""
    return MigrationContext.configure(connection).get_current_revision()


def validate_revision(revision: str | None) -> None:
    """Raise `NasmithError` if this version of nasmith has no migration named `revision`."""
    scripts = ScriptDirectory.from_config(_create_config(None)).walk_revisions()
    if revision and revision not in {script.revision for script in scripts}:
        raise NasmithError(f"the database has schema revision {revision} of a newer nasmith; upgrade nasmith")


def _create_config(connection: Connection | None) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return config
