"""Copies the tables between databases at their own schema revision. A backup holds them as SQLite."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa

from nasmith.errors import NasmithError
from nasmith_master.storage.migrations import get_revision, upgrade_schema, validate_revision
from nasmith_master.storage.tables import metadata

BATCH_ROW_COUNT = 1000


def get_sqlite_url(path: Path) -> sa.URL:
    return sa.URL.create("sqlite", database=str(path))


def get_sqlite_path(url: sa.URL) -> Path | None:
    """Return the database file of `url`, or None if `url` names a server."""
    return Path(url.database or "").resolve() if url.get_backend_name() == "sqlite" else None


def describe_url(url: sa.URL) -> str:
    """Return the database file's path, or the server's URL without its password."""
    return str(get_sqlite_path(url) or url.difference_update_query(["password"]))


@contextmanager
def open_snapshot(url: sa.URL) -> Iterator[sa.Connection]:
    """Yield a read-only connection that sees the database as it was at the connection's first query."""
    if path := get_sqlite_path(url):
        # Read-only mode neither creates a missing file nor checkpoints the write-ahead log.
        url = url.set(database=path.as_uri(), query={"mode": "ro", "uri": "true"})
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        statement = "BEGIN" if path else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"
        connection.exec_driver_sql(statement)
        yield connection


@contextmanager
def open_transaction(url: sa.URL) -> Iterator[sa.Connection]:
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        yield connection


def count_rows(connection: sa.Connection) -> dict[str, int]:
    return {
        name: connection.execute(sa.select(sa.func.count()).select_from(sa.table(name))).scalar_one()
        for name in sa.inspect(connection).get_table_names()
        if name in metadata.tables
    }


def write_sqlite_copy(source: sa.Connection, path: Path) -> None:
    """Write the tables of `source` to a new SQLite file at `path`, and check the file's integrity."""
    path.unlink(missing_ok=True)
    with open_transaction(get_sqlite_url(path)) as target:
        copy_tables(source, target)
    with open_snapshot(get_sqlite_url(path)) as copy:
        if (result := copy.exec_driver_sql("PRAGMA integrity_check").scalar_one()) != "ok":
            raise NasmithError(f"{path} failed its integrity check: {result}")
        if (actual := count_rows(copy)) != (expected := count_rows(source)):
            raise NasmithError(f"{path} has the row counts {actual}, but the database has {expected}")


def copy_tables(source: sa.Connection, target: sa.Connection) -> None:
    """Create the schema of `source` in `target`, which has none, and copy every row."""
    if not (revision := get_revision(source)):
        raise NasmithError("the database has no schema revision")
    validate_revision(revision)
    upgrade_schema(target, revision)
    (schema := sa.MetaData()).reflect(target, only=lambda name, _: name in metadata.tables)
    for table in schema.sorted_tables:
        # JSON is copied as text, so that SQL NULL stays distinct from null and no record is parsed.
        json_names = {column.name for column in table.c if isinstance(column.type, sa.JSON)}
        selected = (sa.cast(c, sa.Text).label(c.name) if c.name in json_names else c for c in table.c)
        inserted = (sa.column(c.name, None if c.name in json_names else c.type) for c in table.c)
        insert = sa.table(table.name, *inserted).insert()
        with source.execute(sa.select(*selected).execution_options(yield_per=BATCH_ROW_COUNT)) as result:
            for rows in result.partitions(BATCH_ROW_COUNT):
                target.execute(insert, [row._asdict() for row in rows])
        if target.dialect.name == "postgresql" and (serial := table.autoincrement_column) is not None:
            sequence = sa.func.pg_get_serial_sequence(table.name, serial.name)
            target.execute(sa.select(sa.func.setval(sequence, sa.func.max(serial))))


def replace_tables(target: sa.Connection, path: Path, archive_schema: str | None) -> None:
    """Replace the tables in the PostgreSQL database `target` with those of the SQLite file `path`.

    The existing tables are moved to the new schema `archive_schema`, or dropped if that is None.
    """
    names = [*metadata.tables, "alembic_version"]
    if archive_schema and not sa.inspect(target).has_schema(archive_schema):
        target.exec_driver_sql(f'CREATE SCHEMA "{archive_schema}"')
        for name in names:
            target.exec_driver_sql(f'ALTER TABLE IF EXISTS {name} SET SCHEMA "{archive_schema}"')
    target.exec_driver_sql(f"DROP TABLE IF EXISTS {', '.join(names)}")
    with open_snapshot(get_sqlite_url(path)) as source:
        copy_tables(source, target)


def relocate_uploads(path: Path, old_directory: Path, new_directory: Path) -> None:
    """Rewrite the paths under `old_directory` that the jobs in the SQLite file `path` hold."""

    def relocate_path(stored: str) -> str:
        is_upload = Path(stored).is_relative_to(old_directory)
        return str(new_directory / Path(stored).relative_to(old_directory)) if is_upload else stored

    jobs = metadata.tables["jobs"]
    with open_transaction(get_sqlite_url(path)) as connection:
        for job_id in connection.scalars(sa.select(jobs.c.id)).all():
            query = sa.select(jobs.c.spec, jobs.c.data_roots).where(jobs.c.id == job_id)
            try:
                spec, data_roots = connection.execute(query).one()
                if spec["data"] and spec["data"]["path"]:
                    spec["data"]["path"] = relocate_path(spec["data"]["path"])
                data_roots = [relocate_path(root) for root in data_roots]
            except (ValueError, LookupError, TypeError):
                continue  # A malformed record is restored unchanged.
            update = jobs.update().where(jobs.c.id == job_id)
            connection.execute(update.values(spec=spec, data_roots=data_roots))
