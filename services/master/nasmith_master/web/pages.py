"""The routes of the web pages. They are read-only: their buttons call the REST API."""

from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import HTMLResponse

from nasmith import plugins
from nasmith.data.files import get_natural_sort_key
from nasmith.errors import SpecError
from nasmith_master.routes.datasets import list_datasets
from nasmith_master.routes.dependencies import Cursor, MasterDep, add_progress, parse_trial_id
from nasmith_master.routes.jobs import list_jobs
from nasmith_master.storage.database import SortKey
from nasmith_master.web.figures import create_job_figures, render_learning_curves
from nasmith_master.web.rendering import render_page
from nasmith_master.web.views import create_trial_view

router = APIRouter(include_in_schema=False)

PAGE_SIZE = 50
MAX_DIRECTORY_COUNT = 500
_HIDDEN_SPACES = ("choices", "handmade", "handmade_neck")

Offset = Annotated[int, Query(ge=0, lt=2**31)]
TrialIds = Annotated[list[str], Query(alias="trial", default_factory=list)]


@router.get("/")
def show_jobs(master: MasterDep, cursor: Cursor = None) -> HTMLResponse:
    return render_page("jobs", jobs=list_jobs(master, cursor, PAGE_SIZE), pool=master.pool)


@router.get("/new")
def show_search_form(master: MasterDep) -> HTMLResponse:
    return render_page(
        "new",
        datasets=list_datasets(master).items,
        directories_by_root={root: _list_subdirectories(root) for root in master.data_roots},
        spaces=[name for name in plugins.list_installed("space") if name not in _HIDDEN_SPACES],
        agents=plugins.list_installed("agent"),
    )


@router.get("/jobs/{job_id}")
def show_job(
    job_id: str, master: MasterDep, sort: SortKey = "level", down: bool = True, start: Offset = 0
) -> HTMLResponse:
    """Show a job and its trials from index `start`, sorted by `sort`, in descending order if `down`."""
    job = master.get_job(job_id)
    trials = master.store.list_sorted_trials(job.id, sort, start, PAGE_SIZE, descending=down)
    return render_page(
        "job",
        job=job,
        pool=master.pool,
        figures=create_job_figures(master.store, job, with_links=True),
        final_trials=add_progress(master, master.store.list_final_trials(job.id))
        if job.state == "training"
        else [],
        trials=add_progress(master, trials),
        paging={"sort": sort, "descending": down, "offset": start, "page_size": PAGE_SIZE},
    )


@router.get("/jobs/{job_id}/data")
def show_job_data(job_id: str, master: MasterDep) -> HTMLResponse:
    return render_page(
        "data", job=(job := master.get_job(job_id)), samples=master.artifacts.load_samples(job.id)
    )


@router.get("/trials/{trial_id}")
def show_trial(trial_id: str, master: MasterDep) -> HTMLResponse:
    return render_page(
        "trial", view=create_trial_view(master, master.store.get_trial(*parse_trial_id(trial_id)))
    )


@router.get("/compare")
def compare_trials(master: MasterDep, trial_ids: TrialIds) -> HTMLResponse:
    if len(trial_ids) != 2:
        raise SpecError(f"select exactly 2 trials to compare, not {len(trial_ids)}")
    trials = [master.store.get_trial(*parse_trial_id(trial_id)) for trial_id in trial_ids]
    curves = render_learning_curves(trials, lambda trial: f"trial {trial.number}")
    return render_page("compare", views=[create_trial_view(master, trial) for trial in trials], curves=curves)


@router.get("/docs")
def show_api_reference(request: Request) -> HTMLResponse:
    return render_page("reference", api=request.app.openapi())


def _list_subdirectories(root: Path) -> list[Path]:
    """Return up to `MAX_DIRECTORY_COUNT` visible subdirectories of `root`, or none if it is unreadable."""
    with suppress(OSError):
        directories = (path for path in root.iterdir() if path.is_dir() and not path.name.startswith("."))
        return sorted(
            islice(directories, MAX_DIRECTORY_COUNT), key=lambda path: get_natural_sort_key(path.name)
        )
    return []
