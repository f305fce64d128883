"""Alembic runs this file on the connection that `upgrade_schema` passes to it."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], render_as_batch=True)
context.run_migrations()
