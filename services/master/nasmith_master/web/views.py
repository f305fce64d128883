"""The view model of a trial, and the report of a job."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from markupsafe import Markup
from starlette.responses import HTMLResponse

from nasmith.errors import format_exception
from nasmith.jobs.views import create_retraining_spec, create_trial_space
from nasmith.schemas.job import Job
from nasmith.schemas.trial import Trial
from nasmith.schemas.worker import Sample
from nasmith_master.jobs.manager import Master
from nasmith_master.routes.dependencies import add_progress
from nasmith_master.web.diagrams import render_diagram
from nasmith_master.web.figures import create_job_figures, render_learning_curves
from nasmith_master.web.rendering import format_role, render_page

log = logging.getLogger(__name__)

REPORT_TRIAL_COUNT = 50


class TrialView(NamedTuple):
    trial: Trial
    job: Job
    diagram: Markup | None
    settings: dict[str, Any]
    """The settings of the network that are listed beside the diagram."""
    related_trials: Sequence[Trial]
    """The trials of the same architecture, at every level."""
    curves: Markup | None
    samples: list[Sample]
    retraining_spec: dict[str, Any] | None
    """The job that the Train button submits."""


def create_trial_view(master: Master, trial: Trial) -> TrialView:
    job, (trial,) = master.get_job(trial.job), add_progress(master, [trial])
    same_key = master.store.find_trials_by_key(job.id, trial.key, 100)
    related = [t for t in same_key if t.task == trial.task and (t.id == trial.id or not t.cached)]
    try:
        space = create_trial_space(job, trial)
        diagram = render_diagram(space, trial.encoding)
        settings = {"space": (trial.space or job.spec.space).name}
        settings |= space.describe_architecture(trial.encoding).settings
    except Exception as error:  # such as a plug-in that is no longer installed, or an invalid encoding
        log.warning("trial %s has no diagram", trial.id, exc_info=True)
        diagram, settings = None, {"no diagram": format_exception(error)}
    curves = render_learning_curves(related, format_role)
    samples = master.artifacts.load_samples(job.id, trial.number)
    spec = create_retraining_spec(job, trial) if job.data and trial.role != "supernet" else None
    return TrialView(trial, job, diagram, settings, related, curves, samples, spec)


def render_report(master: Master, job: Job) -> HTMLResponse:
    """Return the report of `job`, which has no scripts and no links."""
    tasks: list[str | None] = [*job.tasks] or [None]
    best_trials = [trial for task in tasks for trial in master.store.list_best_trials(job.id, 1, task)]
    return render_page(
        "report",
        is_report=True,
        job=job,
        figures=create_job_figures(master.store, job, with_links=False),
        best_views=[create_trial_view(master, trial) for trial in best_trials],
        trials=master.store.list_sorted_trials(job.id, "level", 0, REPORT_TRIAL_COUNT, descending=True),
        samples=master.artifacts.load_samples(job.id),
    )
