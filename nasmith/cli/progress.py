"""Shows a job's progress on standard error: a line for each trial, and a progress bar on a terminal."""

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from nasmith.cli.output import describe_data, escape_unprintable, format_number
from nasmith.client.user import Client
from nasmith.schemas.job import Job
from nasmith.schemas.trial import PENDING_STATES, Trial
from nasmith.utils.units import format_count, format_seconds

TRAINING_STATUS = "final training"


def show_progress(client: Client, job: Job) -> Job:
    """Show the progress of `job` until it finishes or is paused, and return its last state."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    is_terminal = console.is_terminal
    columns = SpinnerColumn(), BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=4, disable=not is_terminal)
    task = bar.add_task("", total=1)
    is_data_printed, last_status, ended_trials = False, None, list[Trial]()
    with bar:
        for event in client.watch(job.id, after=sum(job.trials.values()) - job.count_trials(*PENDING_STATES)):
            if isinstance(event, Trial):
                ended_trials.append(event)
                continue
            job, lines = event, []
            if job.data and not is_data_printed:
                is_data_printed, lines = True, describe_data(job.data)
            status = TRAINING_STATUS if job.state == "training" else (job.status or "").partition(":")[0]
            if status and status != last_status and not is_terminal:
                lines.append(status)
            suffix = "" if is_terminal else f"  [{_describe_search(job)}]"
            lines += [_describe_trial(trial) + suffix for trial in ended_trials if trial.state != "cancelled"]
            last_status, ended_trials = status, []
            for line in lines:
                console.print(escape_unprintable(line))
            fraction, description = job.progress_fraction, job.status or _describe_search(job)
            if job.state == "training" and is_terminal:
                finals = client.list_final_trials(job.id)
                fraction = sum(1 if t.finished_at else t.progress or 0 for t in finals) / len(finals)
                description = f"{TRAINING_STATUS}: {fraction:.0%}{_format_remaining_time(job)}"
            bar.update(task, completed=fraction, description=escape_unprintable(description))
            if job.state == "paused":
                break
    return job


def _describe_search(job: Job) -> str:
    count = f"{job.done} of {job.spec.budget.trials}" if job.spec.budget.trials else job.done
    return f"architectures: {count}, best: {format_number(job.best_reward)}{_format_remaining_time(job)}"


def _format_remaining_time(job: Job) -> str:
    return f", {format_seconds(seconds)} left" if (seconds := job.remaining_seconds) else ""


def _describe_trial(trial: Trial) -> str:
    name = f"trial {trial.number}" + (f" ({trial.label or f'level {trial.level}'})" if trial.level else "")
    name += f" for {trial.task}" if trial.task else ""
    if trial.error:
        return f"{name} {trial.state}: {trial.error}"
    if trial.role == "supernet":
        return "the supernet is trained"
    size = f", {format_count(trial.params)} parameters" if trial.params else ""
    return f"{name}: reward {format_number(trial.reward)}{size}"
