"""The current schema. Every change to it needs a migration."""

from datetime import UTC, datetime

import sqlalchemy as sa


class UtcDateTime(sa.TypeDecorator[datetime]):
    """Stores a datetime as naive UTC on every database, because SQLite does not store time zones."""

    impl = sa.DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


metadata = sa.MetaData()

jobs = sa.Table(
    "jobs",
    metadata,
    sa.Column("serial", sa.Integer, primary_key=True),
    sa.Column("id", sa.String(32), nullable=False, unique=True),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("state", sa.String(16), nullable=False, index=True),
    sa.Column("spec", sa.JSON, nullable=False),
    sa.Column("created_at", UtcDateTime, nullable=False),
    sa.Column("finished_at", UtcDateTime),
    sa.Column("elapsed", sa.Double, nullable=False),
    sa.Column("trials", sa.JSON, nullable=False),
    sa.Column("done", sa.Integer, nullable=False),
    sa.Column("sampled", sa.Integer, nullable=False),
    sa.Column("best_reward", sa.Double),
    sa.Column("best_level", sa.Integer, nullable=False),
    sa.Column("result", sa.JSON),
    sa.Column("paused_in", sa.String(16)),
    sa.Column("error", sa.Text),
    sa.Column("data", sa.JSON),
    sa.Column("hardware", sa.JSON),
    sa.Column("latency_model", sa.JSON),
    sa.Column("data_roots", sa.JSON, nullable=False),
)

# Separate from `jobs`, because a job's row is updated with every trial.
agent_data = sa.Table(
    "agent_data",
    metadata,
    sa.Column("job", sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("kind", sa.String(16), primary_key=True),
    sa.Column("value", sa.JSON, nullable=False),
)

trials = sa.Table(
    "trials",
    metadata,
    sa.Column("job", sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("state", sa.String(16), nullable=False),
    sa.Column("encoding", sa.JSON, nullable=False),
    sa.Column("key", sa.Text, nullable=False),
    sa.Column("level", sa.Integer, nullable=False),
    sa.Column("parent", sa.String(64)),
    sa.Column("role", sa.String(16), nullable=False),
    sa.Column("label", sa.Text),
    sa.Column("space", sa.JSON),
    sa.Column("seed", sa.BigInteger, nullable=False),
    sa.Column("reward", sa.Double),
    sa.Column("metrics", sa.JSON, nullable=False),
    sa.Column("test_metrics", sa.JSON),
    sa.Column("hits", sa.JSON),
    sa.Column("epochs", sa.Double),
    sa.Column("params", sa.BigInteger),
    sa.Column("macs", sa.BigInteger),
    sa.Column("latency_ms", sa.Double),
    sa.Column("latency_measured", sa.Boolean, nullable=False),
    sa.Column("cached", sa.Boolean, nullable=False),
    sa.Column("note", sa.JSON),
    sa.Column("error", sa.Text),
    sa.Column("lost_leases", sa.Integer, nullable=False),
    sa.Column("lease", sa.String(64)),
    sa.Column("lease_seconds", sa.Double),
    sa.Column("started_at", UtcDateTime),
    sa.Column("finished_at", UtcDateTime),
    sa.Column("sequence", sa.Integer),
    sa.Column("spread", sa.JSON),
    sa.Column("task", sa.String(16)),
    sa.Column("curve", sa.JSON),
    sa.Index("ix_trials_rank", "job", "state", "level", "reward"),
    sa.Index("ix_trials_sequence", "job", "sequence", unique=True),
    sa.Index("ix_trials_key", "job", "key"),
)
