"""Downloads a file with a timeout, and stops when the caller cancels."""

import hashlib
import threading
import urllib.request
from collections.abc import Callable
from concurrent.futures import Future, wait
from http.client import HTTPException
from pathlib import Path

from nasmith.errors import DataError

TIMEOUT_SECONDS = 30.0
"""The timeout for connecting and for each read."""
_POLL_SECONDS = 0.2


def download_file(url: str, path: Path, md5: str, check_cancelled: Callable[[], None]) -> None:
    """Download `url` to `path` if its checksum is `md5`. An exception from `check_cancelled` propagates."""
    result, cancelled = Future[bytearray](), threading.Event()

    def read_response() -> None:
        try:
            content = bytearray()
            with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
                while not cancelled.is_set() and (chunk := response.read1(2**20)):
                    content += chunk
            result.set_result(content)
        except Exception as error:
            result.set_exception(error)

    # A blocked socket call cannot be interrupted. The thread writes no file, so it may outlive this call.
    threading.Thread(target=read_response, daemon=True).start()
    try:
        while not wait([result], _POLL_SECONDS).done:
            check_cancelled()
    finally:
        cancelled.set()
    try:
        content = result.result()
    except (OSError, HTTPException) as error:
        raise DataError(f"{url}: {error}") from error
    if (actual := hashlib.md5(content, usedforsecurity=False).hexdigest()) != md5:
        raise DataError(f"{url}: the {len(content):,} bytes received have MD5 {actual}, expected {md5}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
