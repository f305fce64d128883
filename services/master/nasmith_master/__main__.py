"""The entry point of the master process. `nasmith serve` starts it with a listening socket."""

import argparse
import gc
import logging
import os
import socket
import sys
from pathlib import Path

from nasmith.utils.process import block_sigint, stop_on_parent_exit


def main() -> None:
    block_sigint()
    import uvicorn
    from sqlalchemy.exc import SQLAlchemyError

    from nasmith.errors import NasmithError
    from nasmith.settings import Settings
    from nasmith.utils import logs
    from nasmith_master.app import create_app
    from nasmith_master.backup.journal import complete_pending_restore
    from nasmith_master.jobs.manager import Master
    from nasmith_master.storage.database import JobStore
    from nasmith_master.storage.engine import describe_error, get_database_url

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--socket", type=int, required=True, help="the listening socket's file descriptor")
    parser.add_argument("--error-file", type=int, required=True, help="file descriptor for a startup error")
    parser.add_argument("--data-root", type=Path, action="append", default=[])
    args = parser.parse_args()
    settings = Settings.load()
    logs.configure_logging("master")
    try:
        complete_pending_restore(settings)
        store = JobStore(get_database_url(settings))
        master = Master(
            store, args.data_root, settings.ensure_directory("datasets"), settings.ensure_directory("models")
        )
        app = create_app(master, settings.get_token(), int(settings.max_upload_gb * 1e9))
    except Exception as error:
        prefix = "cannot open the database: " if isinstance(error, SQLAlchemyError) else ""
        cause = prefix + describe_error(error)
        logging.getLogger("nasmith_master").error("%s", cause, exc_info=not isinstance(error, NasmithError))
        os.write(args.error_file, f"{cause}\n".encode(errors="backslashreplace"))
        sys.exit(1)
    config = uvicorn.Config(
        app, log_config=None, access_log=False, timeout_keep_alive=75, timeout_graceful_shutdown=2
    )
    server = uvicorn.Server(config)

    def stop_server() -> None:
        master.shutdown_event.set()
        server.should_exit = True

    stop_on_parent_exit(stop_server)
    gc.set_threshold(50_000)  # at the default threshold, garbage collection dominates loading a large job
    server.run([socket.socket(fileno=args.socket)])


if __name__ == "__main__":
    main()
