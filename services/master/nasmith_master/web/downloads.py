"""Downloads of a job's results as CSV, HTML and SVG files."""

import csv
import io
import json
from collections.abc import Iterable, Iterator

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse, StreamingResponse

from nasmith.jobs.views import create_trial_space
from nasmith.schemas.trial import Trial
from nasmith_master.routes.dependencies import MasterDep, parse_trial_id
from nasmith_master.storage.database import JobStore
from nasmith_master.web.diagrams import render_diagram
from nasmith_master.web.views import render_report

router = APIRouter(prefix="/v1")

BATCH_SIZE = 1000
FIELD_COLUMNS = "number", "state", "level", "role", "label", "task", "reward", "params", "macs", "latency_ms"
JSON_COLUMNS = "metrics", "test_metrics", "encoding"


@router.get("/jobs/{job_id}/trials.csv", response_class=StreamingResponse, tags=["jobs"])
def download_trials_csv(job_id: str, master: MasterDep) -> StreamingResponse:
    """Download all trials as CSV. Text that starts like a formula gets a leading apostrophe."""
    chunks = _generate_csv(master.store, master.get_job(job_id).id)
    return StreamingResponse(chunks, 200, _get_attachment_headers(f"{job_id}.csv"), "text/csv")


@router.get("/jobs/{job_id}/report", response_class=Response, tags=["jobs"])
def download_report(job_id: str, master: MasterDep) -> HTMLResponse:
    """Download the job's report as one self-contained HTML file."""
    response = render_report(master, job := master.get_job(job_id))
    response.headers.update(_get_attachment_headers(f"{job.id}.html"))
    return response


@router.get("/trials/{trial_id}/diagram.svg", response_class=Response, tags=["trials"])
def download_diagram(trial_id: str, master: MasterDep) -> Response:
    """Download a diagram of the trial's architecture."""
    trial = master.store.get_trial(*parse_trial_id(trial_id))
    svg = render_diagram(create_trial_space(master.get_job(trial.job), trial), trial.encoding)
    return Response(svg, 200, _get_attachment_headers(f"{trial.id}.svg"), "image/svg+xml")


def _get_attachment_headers(filename: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{filename}"'}


def _generate_csv(store: JobStore, job_id: str) -> Iterator[str]:
    yield _format_csv([(*FIELD_COLUMNS, "seconds", "error", *JSON_COLUMNS)])
    last_number = 0
    while trials := store.list_trials(job_id, last_number, BATCH_SIZE):
        last_number = trials[-1].number
        yield _format_csv(map(_create_row, trials))


def _create_row(trial: Trial) -> list[object]:
    json_cells = [json.dumps(value) if (value := getattr(trial, name)) else "" for name in JSON_COLUMNS]
    return [
        *(getattr(trial, name) for name in FIELD_COLUMNS),
        trial.duration_seconds,
        trial.error,
        *json_cells,
    ]


def _format_csv(rows: Iterable[Iterable[object]]) -> str:
    writer = csv.writer(buffer := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_escape_formula, row) for row in rows)
    return buffer.getvalue()


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
