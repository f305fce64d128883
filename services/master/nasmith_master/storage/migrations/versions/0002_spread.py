"""A final trial's evidence, where its metric is not a share of images."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("trials", sa.Column("spread", sa.JSON(), nullable=True))
