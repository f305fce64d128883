"""The baseline for comparisons: Ray Tune with an ordinary float32 DataLoader loop.

It trains a job's queue if it has one, and otherwise searches the job's space with Optuna's TPE and ASHA.
`run_tune` starts it in a separate process, with the job and the results in JSON files.
"""

import json
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path
from typing import Any

from nasmith.agents.moves import trace
from nasmith.data.dataset import Dataset
from nasmith.quiet_ray import quiet_ray
from nasmith.schemas.job import Job
from nasmith.schemas.job_spec import JobSpec, Recipe
from nasmith.settings import Settings
from nasmith.space import Choice, Decision, create_job_space

RUNGS = (64, 256, 1024)
"""The step counts at which ASHA promotes the best quarter of the trials."""
SEARCH_RECIPE = {"epochs": 100, "lr": 0.003, "schedule": "steps", "step_epochs": 3, "val_images": 1000}


def run_tune(job: Job, settings: Settings, seconds: float = 0) -> list[dict[str, Any]]:
    """Run `job` with Ray Tune, searching for `seconds` unless it has a queue, and return all reports.

    A report's `seconds` count from the start of the first trial, when the images are already decoded.
    """
    job_file, result_file = settings.home / "job.json", settings.home / "peer.json"
    job_file.write_text(job.model_dump_json())
    command = [sys.executable, "-m", __name__, str(job_file), str(seconds), str(result_file)]
    subprocess.run(command, env=settings.build_environment(), stdout=sys.stderr, check=True)
    reports: list[dict[str, Any]] = json.loads(result_file.read_text())
    return reports


@cache
def load_job(job_json: str) -> tuple[Job, Dataset]:
    """Parse `job_json` and load its dataset once per actor, before timing starts, as nasmith's workers do."""
    import torch

    from nasmith.jobs.local_job import LocalJob

    torch.optim.AdamW([torch.zeros(1)])  # finishes torch's imports
    job = Job.model_validate_json(job_json)
    return job, LocalJob(JobSpec(data=job.spec.data, space=job.spec.space)).dataset


def train_trial(config: dict[str, Any], job_json: str) -> None:
    import torch
    from ray import tune

    from benchmarks import plain, tune_peer  # a function of __main__ is pickled without its cache

    job, data = tune_peer.load_job(job_json)
    spec, started = job.spec, time.time()
    encoding = spec.queue[config["index"]] if spec.queue else json.loads(config["encoding"])
    space = create_job_space(spec, job.problem, proxy=bool(spec.queue))
    report = {"encoding": json.dumps(encoding), "started": started}
    if spec.limits.describe_violations(space.cost(encoding)):
        tune.report({**report, "steps": 0, "accuracy": 0.0, "ended": time.time()})
        return
    recipe: Recipe = spec.proxy
    if not spec.queue:
        recipe = Recipe.parse({**SEARCH_RECIPE, "batch_size": recipe.batch_size, "augment": recipe.augment})
    torch.manual_seed(spec.seed)
    for steps, accuracy in plain.train_and_validate(
        space.build(encoding), data, recipe, validation_steps=() if spec.queue else RUNGS
    ):
        tune.report({**report, "steps": steps, "accuracy": accuracy, "ended": time.time()})


def suggest_encoding(job: Job, trial: Any) -> dict[str, str]:
    """Sample an encoding of `job` from the Optuna `trial`, choosing each option by its index.

    Optuna requires fixed options for each name, but a decision's options depend on earlier choices.
    """

    def choose(decision: Decision) -> Choice:
        indices = range(len(decision.options))
        index: int = trial.suggest_categorical(_get_parameter_name(decision), indices)
        return decision.options[index]

    return {"encoding": json.dumps(create_job_space(job.spec, job.problem).sample(choose))}


def list_start_points(job: Job) -> list[dict[str, int]]:
    """Return the starting designs of `job`, as the parameters that `suggest_encoding` suggests."""
    space = create_job_space(job.spec, job.problem)
    return [
        {
            _get_parameter_name(decision): decision.options.index(choice)
            for decision, choice in trace(space, start)
        }
        for start in space.starts()
    ]


def _get_parameter_name(decision: Decision) -> str:
    return f"{decision.name} of {len(decision.options)}"


def main(job_file: str, seconds: str, result_file: str) -> None:
    job, reports = Job.model_validate_json(job_json := Path(job_file).read_text()), []
    with tempfile.TemporaryDirectory() as directory, quiet_ray(Path(directory)) as ray_options:
        import ray
        from ray import tune
        from ray.tune.schedulers import ASHAScheduler
        from ray.tune.search.optuna import OptunaSearch

        class ReportCollector(tune.Callback):
            def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any) -> None:
                reports.append(
                    {key: result[key] for key in ("encoding", "steps", "accuracy", "started", "ended")}
                )

        cpu_count = Settings.load().cpus
        ray.init(**ray_options, num_cpus=cpu_count, num_gpus=0, include_dashboard=False, log_to_driver=False)
        grid, config = {}, tune.TuneConfig(reuse_actors=True, metric="accuracy", mode="max")
        if job.spec.queue:
            grid = {"index": tune.grid_search(list(range(len(job.spec.queue))))}
        else:
            config.search_alg = OptunaSearch(
                partial(suggest_encoding, job), "accuracy", "max", list_start_points(job), seed=job.spec.seed
            )
            config.scheduler = ASHAScheduler("steps", max_t=RUNGS[-1], grace_period=RUNGS[0])
            config.num_samples, config.max_concurrent_trials, config.time_budget_s = (
                -1,
                cpu_count,
                float(seconds),
            )
        results = tune.Tuner(
            tune.with_parameters(train_trial, job_json=job_json),
            param_space=grid,
            tune_config=config,
            run_config=tune.RunConfig(storage_path=directory, verbose=0, callbacks=[ReportCollector()]),
        ).fit()
        assert not results.errors, results.errors[0]
        ray.shutdown()
    start_time = min(report["started"] for report in reports)
    timed_reports = [
        {**r, "encoding": json.loads(r["encoding"]), "seconds": r["ended"] - start_time} for r in reports
    ]
    Path(result_file).write_text(json.dumps(timed_reports))


if __name__ == "__main__":
    main(*sys.argv[1:])
