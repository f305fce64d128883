"""Prevents a second master from opening a PostgreSQL database. A master must be the only writer."""

import time
from contextlib import suppress

import sqlalchemy as sa

from nasmith.errors import NasmithError

_LOCK_KEY = int.from_bytes(b"nasmith", "big")
WAIT_SECONDS = 3.0
"""The timeout for acquiring the lock, in which the server detects that the previous master has exited."""


class DatabaseLockedError(NasmithError):
    def __init__(self) -> None:
        super().__init__("another master is using this database; set NASMITH_URL to connect to it")


class AdvisoryLock:
    """A session-level advisory lock on the database `url`, which is released when its connection closes."""

    def __init__(self, url: sa.URL) -> None:
        self._engine = sa.create_engine(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
        self._connection = self._acquire()

    def renew(self) -> None:
        """Reacquire the lock if the connection was lost. Raises `DatabaseLockedError` if it is held."""
        with suppress(sa.exc.SQLAlchemyError):
            self._connection.execute(sa.select(1))
            return
        self.close()
        self._connection = self._acquire()

    def close(self) -> None:
        self._connection.close()

    def _acquire(self) -> sa.Connection:
        connection, deadline = self._engine.connect(), time.monotonic() + WAIT_SECONDS
        # With these keepalives, the server releases the lock of an unreachable master within a minute.
        for name, value in (("idle", 20), ("interval", 10), ("count", 3)):
            connection.exec_driver_sql(f"SET tcp_keepalives_{name} = {value}")
        while not connection.scalar(sa.select(sa.func.pg_try_advisory_lock(_LOCK_KEY))):
            if time.monotonic() > deadline:
                connection.close()
                raise DatabaseLockedError
            time.sleep(0.1)
        return connection
