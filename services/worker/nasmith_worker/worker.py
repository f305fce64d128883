"""The worker. All of its state can be rebuilt. It does not import Ray: the pool wraps it in an actor."""

import gc
import traceback
from collections.abc import Callable

import torch

from nasmith.client.transport import ApiError, ServiceConnectionError
from nasmith.client.worker import WorkerClient
from nasmith.errors import NasmithError, TrialCancelledError, UnavailableError, format_exception
from nasmith.schemas.cost import COST_NAMES
from nasmith.schemas.job import MAX_THREADS, WORKER_STAGES, Hardware, Job
from nasmith.schemas.trial import LeasedTrial, Role, Trial
from nasmith.schemas.worker import StageReport
from nasmith.storable import escape_text
from nasmith.training import device
from nasmith.training.trainer_factory import translate_oom_errors
from nasmith.utils.heartbeat import KeepAlive, Progress
from nasmith_worker.input_cache import InputCache
from nasmith_worker.job_cache import JobCache
from nasmith_worker.stage_handlers import STAGE_HANDLERS
from nasmith_worker.trials.context import TrialContext, TrialResult
from nasmith_worker.trials.final import run_final_slice
from nasmith_worker.trials.search import run_search_trial
from nasmith_worker.trials.supernet import run_supernet_slice

TRIAL_HANDLERS: dict[Role, Callable[[TrialContext], TrialResult | None]] = {
    "search": run_search_trial,
    "supernet": run_supernet_slice,
    "winner": run_final_slice,
    "baseline": run_final_slice,
    "extra": run_final_slice,
}
RETRY_TIMEOUT_SECONDS = 600
"""How long a request, such as a tell, is retried while the master is unreachable."""


class Worker:
    def __init__(self, url: str, token: str, thread_count: int, use_gpu: bool) -> None:
        self._client = WorkerClient(url, token, retry_timeout=RETRY_TIMEOUT_SECONDS)
        self._cache = JobCache(device.detect_hardware(use_gpu), InputCache(self._client))
        self._thread_count = thread_count
        torch.set_num_threads(thread_count)
        device.retain_freed_memory()
        torch.optim.AdamW([torch.zeros(1)])  # triggers torch's lazy imports before the first trial
        gc.freeze()

    def __repr__(self) -> str:
        return "nasmith worker"

    def get_hardware(self) -> Hardware:
        return self._cache.hardware

    def load_job(self, job: Job) -> None:
        """Load the inputs of `job`. Raises only `UnavailableError`; a trial reports any other error."""
        if job in self._cache:
            return
        self._client.get_status()  # raises if this node cannot reach the master to report results
        try:
            with _watch_job(lambda _: not self._client.get_job(job.id).finished, interval=2) as progress:
                self._cache.get_factories(job, progress)
        except UnavailableError:
            raise
        except Exception as error:
            print(f"{job.name}: {_log_error(error)}", flush=True)

    def run_trial(self, job: Job, trial: LeasedTrial, worker_count: int = 1) -> None:
        """Run `trial`, whose cost the controller has profiled, and tell or release it.

        It uses the cores of `worker_count` workers, of which the controller keeps the others idle.
        """
        try:
            torch.set_num_threads(
                max(self._thread_count, min(MAX_THREADS, self._thread_count * worker_count))
            )
            with self._client.keep_alive(trial) as progress:
                result = self._call_trial_handler(job, trial, progress)
        except TrialCancelledError:
            print(f"trial {trial.id}: stopped", flush=True)
            return
        except ServiceConnectionError:
            raise
        except Exception as error:
            # If the job's inputs cannot be loaded, every further trial would fail in the same way.
            is_fatal = job not in self._cache and not isinstance(error, UnavailableError)
            result = TrialResult(error=_log_error(error), fatal=is_fatal)
        finally:
            torch.set_num_threads(self._thread_count)
            if self._cache.hardware.device == "cuda":
                gc.collect()  # a network and its CUDA graphs form a reference cycle
                torch.cuda.empty_cache()  # the device is shared with other workers
        try:
            if result is None:
                self._client.release(trial)
                print(f"{job.name} trial {trial.number}: saved a checkpoint", flush=True)
            else:
                costs = {name: getattr(trial, name) for name in COST_NAMES}
                finished_trial = self._client.tell(trial, **costs, **result)
                print(_format_summary(self._client.get_job(job.id), finished_trial), flush=True)
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            print(f"trial {trial.id}: the master rejected its result: {error}", flush=True)

    def run_stage(self, job: Job) -> None:
        """Run the stage that `job.state` names, and report its result or error to the master."""
        stage = job.state
        assert stage in WORKER_STAGES
        step_name: str | None = None

        def send_status(fraction: float | None) -> bool:
            status = step_name if fraction is None or not step_name else f"{step_name}: {fraction:.0%}"
            return self._client.report_stage(job.id, StageReport(stage=stage, status=status)).state == stage

        def start_step(name: str) -> Progress:
            nonlocal step_name
            step_name = name
            return progress

        try:
            with _watch_job(send_status, interval=0.5) as progress:
                if not send_status(None):
                    return
                report = STAGE_HANDLERS[stage](job, self._client, self._cache, start_step)
        except TrialCancelledError:
            return
        except UnavailableError:
            raise
        except Exception as error:
            report = StageReport(stage=stage, error=_log_error(error))
        self._client.report_stage(job.id, report)

    def _call_trial_handler(self, job: Job, trial: LeasedTrial, progress: Progress) -> TrialResult | None:
        context = TrialContext(self._client, self._cache.get_factories(job, progress), trial, progress)
        with translate_oom_errors():
            return TRIAL_HANDLERS[trial.role](context)


def _watch_job(send_heartbeat: Callable[[float | None], bool], interval: float) -> KeepAlive:
    """Return a `KeepAlive` that calls `send_heartbeat`, and also cancels the work if the job is deleted."""

    def send_if_exists(progress: float | None) -> bool:
        try:
            return send_heartbeat(progress)
        except ApiError as error:
            if error.status != 404:
                raise
            return False

    return KeepAlive(send_if_exists, interval)


def _log_error(error: Exception) -> str:
    """Print the traceback of `error` if it is unexpected or has a cause, and return a storable message."""
    if error.__cause__ or not isinstance(error, NasmithError):
        traceback.print_exception(error)
    return escape_text(format_exception(error))


def _format_summary(job: Job, trial: Trial) -> str:
    outcome = trial.state if trial.reward is None else f"reward {trial.reward:.4f}"
    outcome = f"{trial.state}: {trial.error}" if trial.error else outcome
    best_reward = "none" if job.best_reward is None else f"{job.best_reward:.4f}"
    budget = job.spec.budget.trials or "as many as time allows"
    return f"{job.name} trial {trial.number}: {outcome}; best so far {best_reward}; {job.done} of {budget}"
