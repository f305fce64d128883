"""The exception classes."""


class NasmithError(Exception):
    """An error whose message names its cause, so the CLI and the API show it without a traceback."""


class SpecError(NasmithError, ValueError):
    """A job, a setting or an encoding is invalid."""


class DataError(NasmithError):
    """A dataset cannot be read."""


class UnavailableError(NasmithError):
    """A required resource is temporarily unavailable, so a retry may succeed."""


class DiskError(DataError, UnavailableError):
    """This machine's cache cannot be written."""


class LimitError(NasmithError):
    """No architecture was found within the job's limits."""


class TrainingError(NasmithError):
    """A network could not be trained."""


class TrialCancelledError(Exception):
    """Raised by a progress callback to abort the operation that called it."""


def format_exception(error: BaseException) -> str:
    """Return the message of `error`, prefixed by its type unless it is a `NasmithError`."""
    return str(error) if isinstance(error, NasmithError) else f"{type(error).__name__}: {error}"
