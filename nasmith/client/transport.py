"""Sends requests to the service, with retries, and converts failures to `NasmithError`."""

import ipaddress
import math
import time
from collections.abc import Iterator
from typing import Any, Self, TypeVar

import httpx
from pydantic import BaseModel
from tenacity import Retrying, retry_if_exception, wait_random_exponential

from nasmith.errors import NasmithError, UnavailableError
from nasmith.schemas.fields import Page
from nasmith.storable import check_storable

ModelT = TypeVar("ModelT", bound=BaseModel)
BACKOFF = wait_random_exponential(multiplier=0.1, max=1)
"""Exponential backoff with full jitter. The cap of 1 s keeps recovery after a restart fast."""


class ApiError(NasmithError):
    """The service responded with the HTTP error code `status`."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.status, str(self))


class ServiceConnectionError(UnavailableError):
    """The service did not respond."""


class Transport:
    """An authenticated connection pool for the service at `url`. It is thread-safe.

    After the service's first response, an idempotent request is retried for up to `retry_timeout` seconds.
    Any other request is retried only if it could not connect.
    """

    def __init__(self, url: str, token: str, *, retry_timeout: float = 60) -> None:
        self.retry_timeout, self._has_connected = retry_timeout, False
        try:
            self.is_loopback = _is_loopback(httpx.URL(url).host)
        except httpx.InvalidURL as error:
            raise NasmithError(f"{url!r} is not a URL: {error}") from error
        self._http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {token}"},
            timeout=httpx.Timeout(120, connect=10),
            trust_env=not self.is_loopback,  # an HTTP_PROXY must not receive a local service's token
            verify=url.startswith("https"),  # plain HTTP needs no certificates, which are slow to load
            limits=httpx.Limits(max_connections=None),
        )

    @property
    def url(self) -> str:
        return str(self._http.base_url).rstrip("/")

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _get(self, model: type[ModelT], path: str, **params: Any) -> ModelT:
        """Send a GET request with those `params` that are not None, and parse the response as `model`."""
        check_storable(params := {name: value for name, value in params.items() if value is not None})
        return model.model_validate_json(self._send_request("GET", path, params=params).content)

    def _post(
        self, model: type[ModelT], path: str, body: BaseModel | None = None, idempotent: bool = True
    ) -> ModelT:
        """Send `body` as JSON in a POST request, and parse the response as `model`."""
        check_storable(body and body.model_dump())
        content, headers = body.model_dump_json() if body else None, {"Content-Type": "application/json"}
        response = self._send_request("POST", path, idempotent, content=content, headers=headers)
        return model.model_validate_json(response.content)

    def _iterate_items(self, model: type[Page[ModelT]], path: str) -> Iterator[ModelT]:
        """Yield the items of all pages of the collection at `path`."""
        page = self._get(model, path, limit=1000)
        yield from page.items
        while page.next is not None:
            page = self._get(model, path, limit=1000, cursor=page.next)
            yield from page.items

    def _send_request(
        self, method: str, path: str, idempotent: bool = True, stream: bool = False, **options: Any
    ) -> httpx.Response:
        """Return the first successful response. `options` are passed to `httpx.Client.build_request`."""
        deadline = math.inf

        def send_once() -> httpx.Response:
            try:
                response = self._http.send(self._http.build_request(method, path, **options), stream=stream)
            except httpx.TransportError as error:
                raise ServiceConnectionError(f"cannot reach the service at {self.url}: {error}") from error
            self._has_connected = True
            if not response.is_success:
                raise ApiError(response.status_code, _read_error_detail(response))
            return response

        def is_retryable(error: BaseException) -> bool:
            if isinstance(error, ServiceConnectionError):
                return (idempotent or isinstance(error.__cause__, httpx.ConnectError)) and self._reconnect()
            return idempotent and isinstance(error, ApiError) and error.status in (502, 503, 504)

        def is_timed_out(_: object) -> bool:
            # The timeout starts at the first failure, and another thread may lower it to abort the retries.
            nonlocal deadline
            deadline = min(deadline, time.monotonic() + self.retry_timeout)
            return time.monotonic() >= deadline

        condition = retry_if_exception(is_retryable)
        return Retrying(retry=condition, stop=is_timed_out, wait=BACKOFF, reraise=True)(send_once)

    def _reconnect(self) -> bool:
        """Prepare for a retry after a connection error, and return whether the service may come back."""
        return self._has_connected


def format_job_path(job_id: str, suffix: str = "") -> str:
    """Return the URL path of the job `job_id`, followed by `suffix`."""
    if not job_id.isalnum():
        raise ApiError(404, f"there is no job {job_id!r}")
    return f"/v1/jobs/{job_id}{suffix}"


def _read_error_detail(response: httpx.Response) -> str:
    response.read()
    try:
        return str(response.json()["detail"])
    except (ValueError, LookupError, TypeError):
        return f"{response.url} returned {response.status_code} {response.reason_phrase}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
