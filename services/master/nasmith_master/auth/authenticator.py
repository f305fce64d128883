"""Authenticates users and workers by bearer token, and browsers by cookie."""

import re
import secrets

from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import Match

from nasmith.settings import derive_worker_token
from nasmith.utils.login_tokens import LIFETIME_SECONDS, create_signed_token, verify_signed_token
from nasmith_master.routes.dependencies import ALLOW_WORKERS
from nasmith_master.web.rendering import render_page

CSRF_HEADER = "X-Nasmith"
"""A page of another origin cannot send this header, because the service approves no CORS preflight."""


def accepts_html(request: Request) -> bool:
    return "text/html" in request.headers.get("accept", "")


class Authenticator:
    """Grants `token` and login cookies every route, and the worker token those with `ALLOW_WORKERS`.

    `routes` are the application's routes in dispatch order.
    """

    def __init__(self, token: str, routes: list[APIRoute]) -> None:
        self._token, self._worker_token, self._routes = token, derive_worker_token(token), routes

    def intercept_request(self, request: Request) -> Response | None:
        """Return a rejection, login or logout response, or None if `request` may proceed to its route."""
        endpoint, cookie_name = f"{request.method} {request.scope['path']}", _get_cookie_name(request)
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        bearer_token = credentials.strip().encode() if scheme.lower() == "bearer" else None
        if bearer_token and secrets.compare_digest(bearer_token, self._token.encode()):
            return self._log_in(request, Response(status_code=204)) if endpoint == "POST /login" else None
        if bearer_token and secrets.compare_digest(bearer_token, self._worker_token.encode()):
            return self._authorize_worker(request)
        link_token = request.query_params.get("login", "")
        if endpoint == "GET /" and verify_signed_token(self._token, "link", link_token):
            return self._log_in(request, RedirectResponse("/", 303))
        cookie = request.cookies.get(cookie_name, "")
        if not credentials and verify_signed_token(self._token, "cookie", cookie):
            if request.method != "GET" and CSRF_HEADER not in request.headers:
                return JSONResponse({"detail": f"cookie authentication needs {CSRF_HEADER}: 1"}, 403)
            if endpoint == "POST /logout":
                (response := Response(status_code=204)).delete_cookie(cookie_name)
                return response
            return None
        if accepts_html(request):
            return render_page("login", 401, is_link_invalid=bool(link_token))
        detail = "missing or invalid token: send `Authorization: Bearer` with the output of `nasmith token`"
        return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})

    def _authorize_worker(self, request: Request) -> Response | None:
        """Return a 403 response unless the route that will handle `request` allows workers.

        A FastAPI dependency cannot do this, because dependencies run after the body has been parsed.
        """
        route = next((route for route in self._routes if route.matches(request.scope)[0] is Match.FULL), None)
        if route and ALLOW_WORKERS.items() <= (route.openapi_extra or {}).items():
            return None
        return JSONResponse({"detail": "the worker token is not authorized for this route"}, 403)

    def _log_in(self, request: Request, response: Response) -> Response:
        """Set a login cookie on `response`, and return `response`."""
        is_https = "https" in (request.scope["scheme"], request.headers.get("x-forwarded-proto"))
        name, value = _get_cookie_name(request), create_signed_token(self._token, "cookie")
        max_age = LIFETIME_SECONDS["cookie"]
        response.set_cookie(name, value, max_age, secure=is_https, httponly=True, samesite="lax")
        return response


def _get_cookie_name(request: Request) -> str:
    """Return a name that includes the port, because a browser shares cookies among all ports of a host."""
    return "nasmith" + "".join(re.findall(r":([0-9]+)$", request.headers.get("host", "")))
