"""Converts database rows to models, and substitutes a failed record for a row that is invalid."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, TypeVar

from pydantic import ValidationError

from nasmith.config import format_validation_errors
from nasmith.errors import format_exception
from nasmith.schemas.job import Job
from nasmith.schemas.trial import format_trial_id
from nasmith.storable import escape_text
from nasmith_master.storage.rows import StoredTrial

log = logging.getLogger(__name__)

Row = Mapping[str, Any]
RecordT = TypeVar("RecordT")


def parse_job(row: Row) -> Job:
    """Raise `ValueError` unless the job is valid, and a client can parse its JSON form."""
    return Job.model_validate_json(Job.model_validate(row).model_dump_json())


def parse_trial(row: Row) -> StoredTrial:
    """Raise `ValueError` unless the trial is valid and serializable."""
    trial = StoredTrial(id=format_trial_id(row["job"], row["number"]), **row)
    trial.model_dump_json()
    return trial


def create_failed_job(row: Row, error: Exception) -> Job:
    """Return a failed job with the valid columns of `row`, and `error` as the cause."""
    job_id, unix_epoch = row["id"], datetime.fromtimestamp(0, UTC)
    defaults = {"id": job_id, "name": job_id, "spec": {"trainer": "external"}, "created_at": unix_epoch}
    # A result is meaningful only with the job's spec and data, either of which may be the invalid column.
    return _recover_columns(parse_job, {**row, "result": None}, defaults, f"job {job_id}", error)


def create_failed_trial(row: Row, error: Exception) -> StoredTrial:
    """Return a failed trial with the valid columns of `row`, and `error` as the cause."""
    job_id, number = row["job"], row["number"]
    defaults = {"job": job_id, "number": number, "encoding": None, "key": ""}
    return _recover_columns(parse_trial, row, defaults, f"trial {format_trial_id(job_id, number)}", error)


@lru_cache(1024)
def _log_once(message: str) -> None:
    """Log `message` with the traceback of the active exception. Open pages read a record repeatedly."""
    log.warning("%s", message, exc_info=True)


def _recover_columns(
    parse: Callable[[Row], RecordT], row: Row, defaults: Row, label: str, error: Exception
) -> RecordT:
    """Return a failed record made of `defaults` and of each column of `row` that `parse` accepts."""
    cause = (
        format_validation_errors(error.errors())
        if isinstance(error, ValidationError)
        else format_exception(error)
    )
    message = escape_text(f"the stored record of {label} is invalid: {cause}")
    _log_once(message)
    failure, columns = {"state": "failed", "error": message}, dict(defaults)
    for name, value in row.items():
        with suppress(ValueError, TypeError):
            parse({**columns, name: value, **failure})
            columns[name] = value
    return parse(columns | failure)
