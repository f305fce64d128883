"""Commands that query or control jobs. If no service is running, they start a master without workers."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

import nasmith
from nasmith.cli import options, output
from nasmith.cli.output import print_json, print_stderr, print_stdout
from nasmith.cli.submit import owns_service, print_job_result
from nasmith.errors import NasmithError
from nasmith.utils.units import format_seconds

app = Typer()


@app.command("jobs")
def list_jobs(as_json: options.Json = False) -> None:
    """List the jobs, newest first."""
    with nasmith.connect(workers=False) as client:
        jobs = list(client.list_jobs())
    rows = []
    for job in jobs:
        trials, best = f"{job.done}/{job.spec.budget.trials or '-'}", output.format_number(job.best_reward)
        created_at = f"{job.created_at.astimezone():%Y-%m-%d %H:%M}"
        rows.append((job.id, job.state, trials, best, format_seconds(job.elapsed), created_at, job.name))
    header = ["job", "state", "trials", "best", "time", "created", "name"]
    print_json(jobs) if as_json else output.print_table(header, rows)


@app.command("watch")
def watch_job(job_id: options.JobId, as_json: options.Json = False) -> None:
    """Show a job's progress until it finishes."""
    from nasmith.cli.progress import show_progress

    with nasmith.connect(workers=False) as client:
        job = client.get_job(job_id)
        if job.finished or not owns_service(client):
            job = show_progress(client, job)
        else:
            print_stderr(f"no service is running; continue this job with `nasmith resume {job.id}`")
        print_job_result(client, job, as_json)


@app.command("best")
def list_best_trials(
    job_id: options.JobId,
    k: Annotated[int, Option("-k", "--k", help="The number of architectures to show.")] = 10,
    pareto: Annotated[str | None, Option(help="Pareto front against params, macs or latency_ms.")] = None,
    task: options.Task = None,
    as_json: options.Json = False,
) -> None:
    """Show a job's best architectures."""
    with nasmith.connect(workers=False) as client:
        best = client.get_pareto_front(job_id, pareto) if pareto else client.list_best_trials(job_id, k, task)
    print_json(best) if as_json else output.print_trials(best)


@app.command("report")
def write_report(
    job_id: options.JobId,
    out: Annotated[Path | None, Option(help="The file to write. Default: JOB.html.")] = None,
    as_json: options.Json = False,
) -> None:
    """Write a job's results as one self-contained HTML file."""
    with nasmith.connect(workers=False) as client:
        html = client.get_report_html(job_id)
    path = out or Path(f"{job_id}.html")
    try:
        path.write_bytes(html)
    except OSError as error:
        raise NasmithError(f"cannot write {path}: {error.strerror}") from error
    output.print_result(as_json, {"file": str(path)}, str(path))


@app.command("pause")
def pause_job(job_id: options.JobId, as_json: options.Json = False) -> None:
    """Stop a job's clock and start no more of its trials."""
    with nasmith.connect(workers=False) as client:
        output.print_state(client.pause_job(job_id), as_json)


@app.command("cancel")
def cancel_job(job_id: options.JobId, as_json: options.Json = False) -> None:
    """End a job, keeping its results so far."""
    with nasmith.connect(workers=False) as client:
        output.print_state(client.cancel_job(job_id), as_json)


@app.command("delete")
def delete_job(job_id: options.JobId) -> None:
    """Delete a finished job with its trials and trained models."""
    with nasmith.connect(workers=False) as client:
        client.delete_job(job_id)
    print_stdout(f"job {job_id} is deleted")
