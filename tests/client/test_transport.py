"""The client's retry rules and event stream, against a mock HTTP transport."""

import httpx
import pytest

from nasmith.client.transport import ApiError, ServiceConnectionError
from nasmith.client.user import Client

STATUS = {"version": "1", "data_roots": [], "pool": None}


def create_client(*results, **options):
    """Return a client whose requests get `results` in order, and the list of the requests it has sent."""
    client, requests = Client("http://127.0.0.1", "secret", **options), []

    def handle_request(request):
        requests.append(request)
        if isinstance(result := results[len(requests) - 1], Exception):
            raise result
        return httpx.Response(result, json=STATUS) if isinstance(result, int) else result

    client._http = httpx.Client(base_url=client.url, transport=httpx.MockTransport(handle_request))
    return client, requests


def test_connection_error_is_not_retried_before_the_first_response():
    client, _ = create_client(httpx.ConnectError("refused"), 200)
    with pytest.raises(ServiceConnectionError, match="refused"):
        client.get_status()


def test_idempotent_request_is_retried_after_gateway_and_read_errors():
    client, requests = create_client(503, httpx.ReadError("reset"), 200)
    assert client.get_status().version == "1" and len(requests) == 3


def test_non_idempotent_request_is_retried_only_after_connect_error():
    client, requests = create_client(200, httpx.ConnectError("refused"), httpx.ReadError("reset"), 503)
    client.get_status()
    with pytest.raises(ServiceConnectionError, match="reset"):
        client.ask("abc")
    with pytest.raises(ApiError, match="503"):
        client.ask("abc")
    assert len(requests) == 4


def test_retries_stop_at_the_retry_timeout():
    client, _ = create_client(503, 200, retry_timeout=0)
    with pytest.raises(ApiError, match="503"):
        client.get_status()


def test_watch_keeps_unicode_line_separators_and_resumes_after_the_last_trial():
    trial = '{"id":"a-1","job":"a","number":1,"state":"failed","encoding":0,"key":"k","sequence":7'
    stream = f'event: trial\ndata: {trial},"error":"a\u2028b"}}\n\nevent: trial\ndata: {trial}'
    response = httpx.Response(200, text=stream, headers={"Content-Type": "text/event-stream"})
    client, requests = create_client(response, 404)
    events = client.watch("a")
    assert next(events).error == "a\u2028b"
    with pytest.raises(ApiError, match="404"):
        next(events)
    assert requests[1].headers["Last-Event-ID"] == "7"
