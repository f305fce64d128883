"""Checks a request's credentials, size, nesting depth and characters before it reaches a route."""

import json
import re
from contextlib import suppress
from itertools import accumulate

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nasmith.errors import SpecError
from nasmith.storable import check_storable, describe_invalid_text
from nasmith_master.auth.authenticator import Authenticator

MAX_BODY_BYTES = 4 * 2**20
MAX_DEPTH = 32
_NON_BRACKETS = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[^\[\]{}"]++', re.DOTALL)


def _check_body(body: bytearray) -> None:
    """Raise a 422 `HTTPException` if `body` is nested too deeply or has a value that cannot be stored."""
    depths = accumulate(1 if bracket in b"[{" else -1 for bracket in _NON_BRACKETS.sub(b"", body))
    if any(depth > MAX_DEPTH for depth in depths):
        raise HTTPException(422, f"the request is nested deeper than the limit of {MAX_DEPTH}")
    with suppress(ValueError, RecursionError):  # the route reports a body that is not JSON
        try:
            check_storable(json.loads(body))
        except SpecError as error:
            raise HTTPException(422, str(error)) from error


def _check_url(request: Request) -> JSONResponse | None:
    """Return a 404 response if the path has a character that cannot be stored, or 422 if the query has."""
    query = "&".join(map("=".join, request.query_params.multi_items()))
    for status, text in ((404, request.scope["path"]), (422, query)):
        if message := describe_invalid_text(text):
            return JSONResponse({"detail": f"the URL is invalid: {message}"}, status)
    return None


class RequestValidationMiddleware:
    """Authenticates every request except `/healthz` before its body is read, and then validates the body."""

    def __init__(self, app: ASGIApp, authenticator: Authenticator) -> None:
        self._app, self._authenticator = app, authenticator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/healthz":
            return await self._app(scope, receive, send)
        request = Request(scope)
        if response := self._authenticator.intercept_request(request) or _check_url(request):
            return await response(scope, receive, send)
        body = bytearray()

        async def receive_validated() -> Message:
            message = await receive()
            body.extend(message.get("body", b""))
            if len(body) > MAX_BODY_BYTES:
                raise HTTPException(413, f"the request is over the limit of {MAX_BODY_BYTES >> 20} MiB")
            if not message.get("more_body"):
                _check_body(body)
            return message

        is_upload = scope["method"] == "PUT"  # streamed to disk, with a separate size limit
        return await self._app(scope, receive if is_upload else receive_validated, send)
