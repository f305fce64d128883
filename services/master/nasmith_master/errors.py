"""Errors with a specific HTTP status code. Any other `NasmithError` results in a 422 response."""

from nasmith.errors import NasmithError


class HttpStatusError(NasmithError):
    status_code: int


class NotFoundError(HttpStatusError):
    status_code = 404


class ConflictError(HttpStatusError):
    status_code = 409


class PayloadTooLargeError(HttpStatusError):
    status_code = 413
