"""Runs the stages of a job, each of which needs exactly one worker."""

import io
import zipfile
from collections.abc import Callable
from typing import Any

from nasmith.client.worker import WorkerClient
from nasmith.data.mirroring.decision import resolve_job_mirroring
from nasmith.errors import SpecError
from nasmith.export import latency
from nasmith.export.latency_calibration import anchor_estimates, describe_calibration, load_or_calibrate
from nasmith.export.previews import create_label_previews
from nasmith.jobs.defaults import resolve_space_name
from nasmith.jobs.final_plan import plan_final_training
from nasmith.jobs.ranking import rank_trials, select_winner
from nasmith.jobs.sizing import create_scaled_spaces
from nasmith.jobs.speed import measure_training_speed
from nasmith.jobs.strategies import MAX_TIMED_TRIALS, get_strategy
from nasmith.jobs.views import create_trial_space
from nasmith.schemas.job import Job, WorkerStage
from nasmith.schemas.trial import Trial
from nasmith.schemas.worker import PoolInfo, PreparationResult, StageReport
from nasmith.settings import Settings
from nasmith.space import create_job_space
from nasmith.utils.heartbeat import Progress
from nasmith_worker.job_cache import JobCache

StartStep = Callable[[str], Progress]
"""Sets the job's status to the name of a step, and returns the callback for that step's progress."""


def prepare_job(job: Job, client: WorkerClient, cache: JobCache, start_step: StartStep) -> StageReport:
    """Load the data and the pretrained weights of `job`, and calibrate a latency model if it needs one."""
    limits = job.spec.limits
    if limits.device == "cuda" and cache.hardware.device != "cuda":
        raise SpecError("limits.device is cuda, but the workers have no GPU")
    dataset = cache.inputs.load(job, start_step("reading the images"))
    start_step("testing horizontal flips")(0)
    summary, latency_model = resolve_job_mirroring(job.spec, dataset), None
    space = create_job_space(spec := resolve_space_name(job.spec, summary), summary.problem)
    space_settings: dict[str, Any] = {}
    if space.pretrained:
        start_step("loading pretrained weights")(0)
        if get_strategy(spec).has_search:
            space_settings, notes = space.restrict_to_available_weights()
            summary = summary.model_copy(update={"notes": [*summary.notes, *notes]})
            spec = spec.model_copy(update={"space": spec.space.model_copy(update=space_settings)})
            (space := create_job_space(spec, summary.problem)).prefetch_weights()
        else:  # the space's other networks need not be loadable
            space.initialize(space.build(spec.train), spec.train)
    if limits.latency_ms:
        spaces, directory = create_scaled_spaces(spec, space), Settings.load().ensure_directory("latency")
        progress = start_step("timing sample networks")
        latency_model = anchor_estimates(
            load_or_calibrate(spaces, limits.device, directory, progress), space, limits
        )
        summary = summary.model_copy(update={"notes": [*summary.notes, describe_calibration(latency_model)]})
    hardware = cache.hardware
    if job.spec.budget.time:
        start_step("measuring the training speed")(0)
        pool = client.get_status().pool or PoolInfo()
        workers_per_node = max(1, pool.count_job_workers(job) // max(1, pool.nodes))
        changes = {"measured_speed": measure_training_speed(hardware), "workers_per_node": workers_per_node}
        hardware = hardware.model_copy(update=changes)
    prepared = PreparationResult(
        data=summary, hardware=hardware, latency_model=latency_model, space_settings=space_settings
    )
    return StageReport(stage="preparing", prepared=prepared, samples=create_label_previews(dataset))


def measure_best_trials(
    job: Job, client: WorkerClient, cache: JobCache, start_step: StartStep
) -> StageReport:
    """Measure search trials of `job` until the best by reward, and the winner, are within its limit."""
    space, limits = create_job_space(job.spec, job.problem), job.spec.limits
    progress, latencies = start_step("timing finalists"), dict[str, float]()
    best_trials = client.list_best_trials(job.id, MAX_TIMED_TRIALS)
    for index, trials in enumerate((best_trials, rank_trials(job.spec, space, best_trials))):
        for trial in trials:
            progress(index / 2)
            latencies[trial.id] = (
                latencies.get(trial.id)
                or _get_measured_latency(trial)
                or latency.measure_latency(
                    space, trial.encoding, limits.device, limits.latency_ms, job.latency_model
                )
            )
            if latencies[trial.id] <= (limits.latency_ms or 0):
                break
    return StageReport(stage="measuring", latencies=latencies)


def plan_finalists(job: Job, client: WorkerClient, cache: JobCache, start_step: StartStep) -> StageReport:
    """Select each task's winner and baselines for `job`, and plan their final training."""
    progress, has_search = start_step("planning final training"), get_strategy(job.spec).has_search
    winners = [
        (
            factory,
            select_winner(job.spec, factory.space, client.list_best_trials(job.id, MAX_TIMED_TRIALS, task))
            if has_search
            else None,
        )
        for task, factory in cache.get_factories(job, progress).items()
    ]
    job, pool = client.get_job(job.id), client.get_status().pool  # the plan needs the current clock
    plan = plan_final_training(job, winners, pool.count_job_workers(job) if pool else 1, progress)
    return StageReport(stage="planning", planned=plan)


def measure_trained_models(
    job: Job, client: WorkerClient, cache: JobCache, start_step: StartStep
) -> StageReport:
    """Measure the latencies of the final models of `job`. A job measures each network only once."""
    progress, latencies = start_step("timing the trained models"), dict[str, float]()
    final_trials = [trial for trial in client.list_final_trials(job.id) if trial.state == "completed"]
    trials = client.list_trials(job.id) if job.spec.limits.latency_ms else ()
    measured = {_identify_network(t): ms for t in trials if (ms := _get_measured_latency(t))}
    for trial in final_trials:
        progress(len(latencies) / len(final_trials))
        if (network := _identify_network(trial)) not in measured:
            measured[network] = _measure_trained_model(job, client, trial)
        latencies[trial.id] = measured[network]
    return StageReport(stage="timing", latencies=latencies)


STAGE_HANDLERS: dict[WorkerStage, Callable[[Job, WorkerClient, JobCache, StartStep], StageReport]] = {
    "preparing": prepare_job,
    "measuring": measure_best_trials,
    "planning": plan_finalists,
    "timing": measure_trained_models,
}


def _measure_trained_model(job: Job, client: WorkerClient, trial: Trial) -> float:
    limits = job.spec.limits
    if limits.device == "cuda":
        return latency.measure_latency(
            create_trial_space(job, trial), trial.encoding, "cuda", limits.latency_ms
        )
    export = zipfile.ZipFile(io.BytesIO(client.get_file(trial, "export")))
    return latency.measure_onnx_latency(export.read("model.onnx"), limits.latency_ms, job.latency_model)


def _get_measured_latency(trial: Trial) -> float | None:
    return trial.latency_ms if trial.latency_measured else None


def _identify_network(trial: Trial) -> tuple[object, ...]:
    """Return a value that is equal for trials of one network. The key omits settings such as the width."""
    return trial.key, trial.task, trial.params, trial.macs
