import threading

import pytest

from nasmith.errors import TrialCancelledError
from nasmith.utils.heartbeat import KeepAlive


def test_keep_alive_logs_repeated_error_once_and_delivers_cancellation(caplog):
    results = iter([ValueError("malformed response"), ValueError("malformed response"), True, False])

    def send_heartbeat(_):
        if isinstance(result := next(results), Exception):
            raise result
        return result

    existing_threads = set(threading.enumerate())
    with KeepAlive(send_heartbeat, interval=0.001) as report_progress:
        for thread in set(threading.enumerate()) - existing_threads:
            thread.join()
        with pytest.raises(TrialCancelledError):
            report_progress(0.5)
    assert [str(record.exc_info[1]) for record in caplog.records] == ["malformed response"]
