"""Migrates the dumps in `stored/`, each written by the version of the code that had its schema revision."""

import sqlite3
from datetime import datetime
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from nasmith_master.storage import migrations
from tests.master.conftest import MasterApi

REVISIONS = sorted(path.name[:4] for path in Path(migrations.__path__[0]).glob("versions/0*.py"))


def assert_contains(actual, expected):
    """Assert that `actual` has every value in `expected`. It may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_contains(*pair)
    elif isinstance(expected, datetime):
        assert datetime.fromisoformat(actual).replace(tzinfo=None) == expected
    else:
        assert actual == expected


@pytest.mark.parametrize("revision", REVISIONS)
def test_old_database_is_migrated_without_loss_and_search_continues(revision, database, tmp_path):
    dump = (Path(__file__).parent / f"stored/{revision}.sql").read_text()
    sqlite3.connect(tmp_path / "old").executescript(dump)
    source_engine = sa.create_engine(f"sqlite:///{tmp_path}/old", poolclass=sa.NullPool)
    target_engine = sa.create_engine(database, poolclass=sa.NullPool)
    with source_engine.connect() as source, target_engine.begin() as target:
        assert source.scalar(sa.text("select version_num from alembic_version")) == revision
        config = Config(attributes={"connection": target})
        config.set_main_option("script_location", migrations.__path__[0])
        command.upgrade(config, revision)
        (schema := sa.MetaData()).reflect(source, only=["jobs", "trials"])
        rows = {
            table.name: [dict(row) for row in source.execute(table.select()).mappings()]
            for table in schema.sorted_tables
        }
        for table in schema.sorted_tables:
            target.execute(table.insert(), rows[table.name])
    api = MasterApi(tmp_path, database)
    for row in rows["jobs"]:
        del row["serial"]
        assert_contains(api.master.store.get_job(row["id"]).model_dump(mode="json"), row)
    for row in rows["trials"]:
        assert_contains(api.master.store.get_trial(row["job"], row["number"]).model_dump(mode="json"), row)

    (pending,) = (row for row in rows["trials"] if row["state"] == "running")
    api.post(f"trials/{pending['job']}-{pending['number']}/tell", lease=pending["lease"], reward=1)
    assert api.run_trials(pending["job"])["trials"] == {"completed": 4}
    api.master.store.close()
