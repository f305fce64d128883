"""The task that a trial is for, in a job with several."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("trials", sa.Column("task", sa.String(16), nullable=True))
