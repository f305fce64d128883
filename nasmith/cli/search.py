"""Commands that run a search."""

from typing import Annotated

from typer import BadParameter, Option, Typer

import nasmith
from nasmith.cli import options, submit
from nasmith.cli.output import print_state

app = Typer()

DEMO_JOB = {
    "name": "demo",
    "data": {"name": "digits"},
    "space": {"name": "nsc", "max_layers": 8},
    "budget": {"trials": 16, "time": 70},
    "limits": {"params": "200k"},
}


@app.command("demo")
def run_demo(as_json: options.Json = False) -> None:
    """Search, train and export in about a minute, on generated images of digits. Needs no download."""
    from nasmith.settings import Settings

    submit.run_job(DEMO_JOB, as_json, export_root=Settings.load().ensure_directory("demo"))


@app.command("search")
def run_search(
    source: options.Source,
    space: options.Space = None,
    agent: Annotated[
        str | None, Option(help="surrogate, evolution, ppo, q_learning, random, supernet or a plug-in.")
    ] = None,
    trials: Annotated[int | None, Option(help="The number of distinct architectures to evaluate.")] = None,
    time: Annotated[str | None, Option(help="The job's time budget. Default without --trials: 15m.")] = None,
    max_params: options.MaxParams = None,
    max_macs: Annotated[str | None, Option(help="The maximum multiply-adds per image, such as 300M.")] = None,
    max_latency_ms: Annotated[float | None, Option(help="The maximum per image, on one CPU thread.")] = None,
    no_final: Annotated[bool, Option("--no-final", help="Search only, and train no model.")] = False,
    compare: options.Compare = False,
    seed: options.Seed = None,
    name: options.Name = None,
    assignments: options.Assignments = None,
    detach: options.Detach = False,
    as_json: options.Json = False,
) -> None:
    """Search for a network, compare it with a manually designed baseline, and fully train the better."""
    if no_final and compare:
        raise BadParameter("--compare needs the final training that --no-final skips")
    overrides = {
        "space.name": space,
        "agent.name": agent,
        "budget.trials": trials,
        "budget.time": time,
        "limits.params": max_params,
        "limits.macs": max_macs,
        "limits.latency_ms": max_latency_ms,
        "final.enabled": False if no_final else compare or None,
        "final.baselines": "all" if compare else None,
        "seed": seed,
        "name": name,
    }
    submit.run_job(submit.apply_overrides(submit.load_job(source), overrides, assignments), as_json, detach)


@app.command("resume")
def resume_job(job_id: options.JobId, as_json: options.Json = False) -> None:
    """Continue a paused or interrupted job. If no service is running, run the job here until it finishes."""
    with nasmith.connect() as client:
        job = client.resume_job(job_id)
        if submit.owns_service(client):
            job = submit.attach_to_job(client, job)
            if not as_json:
                return submit.print_job_result(client, job, as_json)
    return print_state(job, as_json)
