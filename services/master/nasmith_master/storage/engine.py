"""Locates the database, and describes its errors."""

import sqlalchemy as sa

from nasmith.errors import format_exception
from nasmith.settings import Settings


def get_database_url(settings: Settings) -> sa.URL:
    """Return `NASMITH_DATABASE_URL`, or else the URL of the SQLite file in the state directory."""
    default_url = sa.URL.create("sqlite", database=str(settings.home / "nasmith.db"))
    return sa.make_url(settings.database_url or default_url)


def describe_error(error: Exception) -> str:
    """Return `error` as one line. For a database error, this is the driver's message without the SQL."""
    message = str(error.orig) if isinstance(error, sa.exc.DBAPIError) else format_exception(error)
    return " ".join(message.split())
