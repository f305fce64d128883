"""Creates the FastAPI application of a master."""

import logging
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from sqlalchemy.exc import OperationalError
from starlette.exceptions import HTTPException

from nasmith.config import format_validation_errors
from nasmith.errors import NasmithError
from nasmith.schemas.service import ErrorResponse
from nasmith_master.auth.authenticator import Authenticator, accepts_html
from nasmith_master.auth.middleware import RequestValidationMiddleware
from nasmith_master.errors import HttpStatusError
from nasmith_master.jobs.manager import Master
from nasmith_master.routes import catalog, controller, datasets, events, files, inputs, jobs, metrics, trials
from nasmith_master.web import downloads, pages
from nasmith_master.web.rendering import render_page

log = logging.getLogger(__name__)

ROUTE_MODULES = trials, jobs, events, files, inputs, controller, datasets, catalog, metrics, downloads, pages


def create_app(master: Master, token: str, max_upload_bytes: int) -> FastAPI:
    """Return the application that serves `master` to clients with the bearer token `token`.

    `max_upload_bytes` limits each uploaded dataset or file. The master's clock runs during the lifespan.
    """

    @asynccontextmanager
    async def run_lifespan(_: FastAPI) -> AsyncIterator[None]:
        clock_thread = threading.Thread(target=master.run_clock, name="clock", daemon=True)
        clock_thread.start()
        yield
        master.shutdown_event.set()
        clock_thread.join()
        master.store.close()

    app = FastAPI(
        title="nasmith",
        version=version("nasmith"),
        lifespan=run_lifespan,
        docs_url=None,  # FastAPI's pages load scripts from a CDN, so `web.pages` serves /docs
        redoc_url=None,
        responses={
            "4XX": {"model": ErrorResponse, "description": "The request was rejected."},
            503: {"model": ErrorResponse, "description": "The database or the disk is unavailable. Retry."},
        },
        dependencies=[Depends(HTTPBearer(auto_error=False))],  # for OpenAPI only; the middleware enforces it
    )
    app.state.master, app.state.max_upload_bytes = master, max_upload_bytes
    for module in ROUTE_MODULES:
        app.include_router(module.router)
    routes = [route for module in ROUTE_MODULES for route in module.router.routes]
    app.add_middleware(RequestValidationMiddleware, Authenticator(token, routes))

    @app.exception_handler(NasmithError)
    async def handle_nasmith_error(request: Request, error: NasmithError) -> Response:
        _log_cause(request, error)
        status_code = error.status_code if isinstance(error, HttpStatusError) else 422
        return _create_error_response(request, status_code, str(error))

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        _log_cause(request, error)
        return _create_error_response(request, 422, _describe_validation_error(error))

    @app.exception_handler(HTTPException)
    async def handle_http_error(request: Request, error: HTTPException) -> Response:
        _log_cause(request, error)
        return await http_exception_handler(request, error)

    @app.exception_handler(OperationalError)
    async def handle_database_error(request: Request, error: OperationalError) -> Response:
        log.error("database: %s", error.orig, exc_info=error)
        return _create_error_response(request, 503, f"the database is unavailable; retry: {error.orig}")

    @app.exception_handler(OSError)
    async def handle_os_error(request: Request, error: OSError) -> Response:
        log.error("state directory: %s", error, exc_info=error)
        detail = f"the service cannot access its state directory; retry: {error.strerror}"
        return _create_error_response(request, 503, detail)

    return app


def _describe_validation_error(error: RequestValidationError) -> str:
    if isinstance(error.body, bytes):
        return "send the body as JSON, with `Content-Type: application/json`"
    if (first := error.errors()[0])["type"] == "json_invalid":
        return f"the body is not JSON: {first['ctx']['error']} at character {first['loc'][1]}"
    return format_validation_errors(
        {**details, "loc": details["loc"][1:] or details["loc"]} for details in error.errors()
    )


def _log_cause(request: Request, error: Exception) -> None:
    """Log the traceback of `error` if it wraps another exception, which the response does not show."""
    if error.__cause__:
        log.warning("%s %r was rejected", request.method, request.scope["path"], exc_info=error)


def _create_error_response(request: Request, status_code: int, detail: str) -> Response:
    if accepts_html(request):
        return render_page("error", status_code, detail=detail)
    return JSONResponse({"detail": detail.encode(errors="replace").decode()}, status_code)
