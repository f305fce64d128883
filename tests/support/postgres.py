"""A private PostgreSQL server, run from the installed binaries."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

INITDB = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)


class Postgres:
    def __init__(self, directory: Path, user: str, password: str, prefix: Sequence[str] = ()) -> None:
        """Create a database named `user` in `directory`. `prefix` is a command that wraps the server's."""
        self._directory, self._prefix = directory, [*prefix]
        (directory / "password").write_text(password)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            shutil.chown(directory, "postgres")
            self._prefix += ["setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups"]
        auth_options = (f"--username={user}", "--pwfile=password", "--auth=scram-sha-256")
        self._run_program("initdb", *auth_options, "--encoding=UTF8", "--no-sync")
        self._run_program(
            "postgres", "--single", "-c", "log_checkpoints=off", "postgres", stdin=f"CREATE DATABASE {user}"
        )
        with (directory / "data/pg_hba.conf").open("a") as rules:
            rules.write("host all all samenet scram-sha-256\n")

    def start(self, listen: str = "", *, fsync: bool = True) -> None:
        options = f"-c listen_addresses='{listen}' -c fsync={fsync} -k {self._directory}"
        self._run_program("pg_ctl", "start", "--log=log", "--options", options)

    def crash(self) -> None:
        """Stop the server without a checkpoint, if it is running."""
        self._run_program("pg_ctl", "stop", "--mode=immediate", check=False)

    def _run_program(self, program: str, *arguments: str, stdin: str = "", check: bool = True) -> None:
        assert INITDB, "PostgreSQL is not installed"
        command = [*self._prefix, str(Path(INITDB).resolve().with_name(program)), *arguments]
        env = {**os.environ, "PGDATA": str(self._directory / "data")}
        subprocess.run(
            command,
            env=env,
            cwd=self._directory,
            input=stdin.encode(),
            check=check,
            stdout=subprocess.DEVNULL,
        )


@contextmanager
def start_postgresql(*, fsync: bool = True) -> Iterator[str]:
    """Yield the URL of an empty database on a private Unix socket."""
    with tempfile.TemporaryDirectory() as directory:
        server = Postgres(Path(directory), "nasmith", "unguarded")
        server.start(fsync=fsync)
        try:
            yield f"postgresql+psycopg://nasmith:unguarded@/nasmith?host={directory}"
        finally:
            server.crash()
