"""Runs one job: leases its trials, accepts their results and advances its clock."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime

from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from nasmith.agents import Candidate
from nasmith.errors import LimitError, NasmithError, format_exception
from nasmith.jobs.final_rounds import is_blocked
from nasmith.jobs.strategies import get_strategy
from nasmith.schemas.cost import COST_NAMES
from nasmith.schemas.job import Job
from nasmith.schemas.job_spec import AUTO
from nasmith.schemas.trial import PENDING_STATES, Heartbeat, HeartbeatResponse, Release, Tell
from nasmith.schemas.worker import PoolInfo, StageReport
from nasmith.space import create_job_space
from nasmith_master.errors import ConflictError
from nasmith_master.jobs.clock import WorkerUsage
from nasmith_master.jobs.record import JobRecord, create_trial
from nasmith_master.jobs.sampler import Sampler
from nasmith_master.jobs.state_machine import JobStateMachine
from nasmith_master.jobs.termination import can_add_architecture, is_timed_out
from nasmith_master.jobs.trial_results import apply_trial_result
from nasmith_master.storage.database import JobStore
from nasmith_master.storage.rows import StoredTrial

log = logging.getLogger(__name__)

MAX_LOST_LEASES = 3
"""A search trial fails when it has lost this many leases."""
MAX_LOST_SLICES = 10
"""A trial that resumes from checkpoints fails when it has lost this many consecutive leases."""
CLOCK_SAVE_SECONDS = 2.0
BATCH_SECONDS = 0.05
"""How long a new trial may wait for others, to be stored in one transaction with them."""
STAGE_TIMEOUT_SECONDS = 5.0
"""A worker reports twice a second during a stage. After this long without a report it no longer counts."""
INTERNAL_ERROR_PREFIX = "the master could not advance the job: "


class Runner:
    """Serves the requests for one job. Thread-safe.

    The record's lock guards the job's state and is never held while the agent runs. `_agent_lock` serializes
    the threads that add trials, and is acquired first.
    """

    def __init__(self, store: JobStore, job: Job, on_change: Callable[[], None]) -> None:
        self.listeners: set[Callable[[], None]] = set()
        """Called on each change to this job or its trials, in the writer's thread. They must not block."""
        self._store, self._record = store, JobRecord(store, job, self._notify_listeners)
        self._state_machine, self._strategy = JobStateMachine(self._record), get_strategy(job.spec)
        self._agent_lock, self._on_change = threading.Lock(), on_change
        self._sampler: Sampler | None = None
        self._exhausted_at_count: int | None = None
        """The number of finished trials when the sampler last returned no trial."""
        self._status: str | None = None
        self._trial_progress: dict[int, float] = {}
        self._stage_report_times: dict[str, float] = {}

    @property
    def job(self) -> Job:
        job = self._record.job
        blocked_count = (
            sum(map(is_blocked, self._record.pending_trials.copy().values()))
            if job.state == "training"
            else 0
        )
        return job.model_copy(
            update={"status": None if job.finished else self._status, "blocked": blocked_count}
        )

    def get_trial_progress(self, number: int) -> float | None:
        return self._trial_progress.get(number)

    def get_worker_usage(self, pool: PoolInfo) -> WorkerUsage:
        """Return how many of the workers in `pool` the job holds and could use. Takes no lock."""
        job = self.job
        device, worker_count = pool.get_job_device(job), pool.count_job_workers(job)
        if job.finished or job.spec.external:
            return WorkerUsage(device, 0, 0)
        reported_at = self._stage_report_times.get(job.state)
        is_in_stage = reported_at is not None and time.monotonic() - reported_at < STAGE_TIMEOUT_SECONDS
        if job.state != "running":
            demand = self._strategy.get_worker_limit(job) or 0
        elif self._exhausted_at_count == self._record.finished_count:
            demand = max(1, job.count_trials(*PENDING_STATES))
        else:
            demand = self._strategy.get_worker_demand(job, worker_count)
        return WorkerUsage(device, job.count_trials("running") + is_in_stage, min(demand, worker_count))

    def ask(self, lease_durations: Sequence[float]) -> Sequence[StoredTrial | None]:
        """Answer a nonempty prefix of a batch of asks, each given by its seconds in `lease_durations`.

        An answer is a leased trial, or None if the job has no trial to lease now.
        """
        with self._agent_lock:
            while True:
                with self._record:
                    queued = self._list_queued_trials()[: len(lease_durations)]
                    can_propose = self.job.state == "running" and self._strategy.accepts_trials
                    if not self._can_lease() or not (queued or can_propose):
                        break
                try:
                    trials = list(map(self._add_cost, queued)) or self._propose_trials(len(lease_durations))
                    if not trials:
                        break
                    if leased := self._lease_trials(trials, lease_durations):
                        return leased
                except DBAPIError:
                    self._sampler = None
                    raise
                except Exception as error:
                    prefix = "" if isinstance(error, LimitError) else "the agent or the space failed: "
                    with self._record:
                        self._state_machine.fail(prefix + format_exception(error))
                    break
        return [None] * len(lease_durations)

    def enqueue(self, value: object) -> tuple[StoredTrial, bool]:
        """Queue the encoding or architecture name `value`. Return its trial and whether that is new."""
        space = create_job_space(self.job.spec, self.job.problem)
        encoding = space.parse(value)
        candidate = Candidate(encoding, space.key(encoding))
        with self._agent_lock, self._record:
            job = self.job
            if existing := self._store.find_trials_by_key(job.id, candidate.key, 1):
                return existing[0], False
            if (job.paused_in or job.state) not in ("preparing", "running"):
                raise ConflictError(f"job {job.id} is {job.state} and accepts no more trials")
            if not self._strategy.accepts_trials:
                raise ConflictError(
                    f"job {job.id} accepts no trials, because it sets `train` or agent=supernet"
                )
            if job.spec.space.name == AUTO:
                raise ConflictError(
                    f"job {job.id} has not resolved space=auto yet; set `space`, or retry later"
                )
            if not can_add_architecture(job):
                raise ConflictError(
                    f"job {job.id} has used its trial budget, with {job.sampled} architectures"
                )
            sampler, self._sampler = self._sampler, None  # discarded if the write fails
            (trial,) = self._record.write(create_trial(job, self._record.trial_count + 1, candidate))
            if sampler:
                sampler.add_pending(encoding)
            self._sampler = sampler
            return trial, True

    def heartbeat(self, number: int, heartbeat: Heartbeat) -> HeartbeatResponse:
        """Renew the lease of trial `number`, and record the progress in `heartbeat`."""
        with self._record:
            trial = self._get_leased_trial(number, heartbeat.lease)
            if trial.state == "queued":  # the lease has expired, but the trial has not been leased again
                (trial,) = self._record.write(trial.model_copy(update={"state": "running"}))
            if trial.state == "running":
                self._record.lease_renewal_times[number] = time.monotonic()
                if heartbeat.progress is not None:
                    self._trial_progress[number] = heartbeat.progress
                if (probabilities := heartbeat.probabilities) and trial.role == "supernet":
                    (trial,) = self._record.write(trial.model_copy(update={"note": dict(probabilities)}))
                    self._status = f"searching in the supernet: {heartbeat.progress or 0:.0%}"
            fields = {**trial.model_dump(), "progress": self._trial_progress.get(number)}
            return HeartbeatResponse(**fields, stop=trial.state != "running")

    def tell(self, tells: Sequence[tuple[int, Tell]]) -> list[StoredTrial | NasmithError]:
        """Answer the longest prefix of the `(trial number, tell)` pairs in `tells` with distinct numbers."""
        with self._record:
            job, changed_trials = self.job, list[StoredTrial]()
            answers: dict[int, StoredTrial | NasmithError] = {}
            for number, tell in tells:
                if number in answers:
                    break
                try:
                    answers[number] = trial = self._get_leased_trial(number, tell.lease)
                    changed_trials += apply_trial_result(job, trial, tell)
                except NasmithError as error:
                    answers[number] = error
            if changed_trials:
                is_recovered = _failed_by_timeout(job) and any(t.state == "completed" for t in changed_trials)
                job_changes = {"state": "completed", "error": None} if is_recovered else {}
                stored_trials = self._record.write(*changed_trials, **job_changes)
                answers |= {trial.number: trial for trial in stored_trials if trial.number in answers}
                self._status = None
                for number, tell in tells:
                    if tell.fatal and tell.error and any(trial.number == number for trial in changed_trials):
                        self._state_machine.fail(tell.error)
                self._advance_state()
            return list(answers.values())

    def release(self, number: int, release: Release) -> StoredTrial:
        """Requeue trial `number` if it is running. A `release` with an error counts as a lost lease."""
        with self._record:
            trial = self._get_leased_trial(number, release.lease)
            return self._requeue_trial(trial, release.error) if trial.state == "running" else trial

    def get_pending_trial(self, number: int, lease: str) -> StoredTrial:
        """Return trial `number`. Raise `ConflictError` if it has finished or `lease` does not hold it."""
        with self._record:
            trial = self._get_leased_trial(number, lease)
            if trial.state not in PENDING_STATES:
                raise ConflictError(f"trial {trial.id} is {trial.state}")
            return trial

    def pause(self) -> None:
        self._apply_transition(self._state_machine.pause)

    def resume(self) -> None:
        self._apply_transition(self._state_machine.resume)

    def cancel(self) -> None:
        self._apply_transition(self._state_machine.cancel)

    def apply_report(self, report: StageReport, worker_count: int) -> None:
        """Apply `report` if the job is still in the state that it names, and ignore it otherwise.

        A duplicate report therefore has no effect. `worker_count` is used to size the job's trials.
        """
        with self._record, self._fail_job_on_error():
            if self.job.state == report.stage:
                # Applying `prepared` can take seconds, to profile the space's networks.
                self._status = "sizing the networks" if report.prepared else report.status
                self._stage_report_times[report.stage] = time.monotonic()
                self._state_machine.apply_report(report, worker_count)
                self._exhausted_at_count = None  # a search that resumes has a new sampler
                self._status = report.status

    def advance_clock(self, seconds: float, *, rate: float) -> None:
        """Advance the clock by `seconds * rate`, requeue trials with expired leases, and advance the state.

        An external job uses no workers, so its clock ignores `rate` and starts with its first trial.
        """
        with self._record, self._fail_job_on_error():
            record, job, now = self._record, self.job, time.monotonic()
            if job.finished:
                return
            if job.state != "paused":
                has_started = record.trial_count > job.count_trials("queued") or record.elapsed > 0
                record.elapsed += seconds * (has_started if job.spec.external else rate)
            for number, trial in list(record.pending_trials.items()):
                is_expired = now - record.lease_renewal_times.get(number, now) > (trial.lease_seconds or 0)
                if trial.state == "running" and is_expired and number in record.pending_trials:
                    self._requeue_trial(trial, f"no heartbeat for {trial.lease_seconds:g} s", trial.lease)
            self._advance_state()
            if record.unsaved_seconds >= CLOCK_SAVE_SECONDS:
                record.write()

    @contextmanager
    def _fail_job_on_error(self) -> Iterator[None]:
        """Fail the job on any exception but a database error, because a retry would raise it again."""
        try:
            yield
        except SQLAlchemyError:
            raise
        except Exception as error:
            with self._record:
                if self.job.finished:
                    raise
                self._state_machine.fail(INTERNAL_ERROR_PREFIX + format_exception(error))

    def _notify_listeners(self) -> None:
        for listener in (self._on_change, *self.listeners.copy()):
            listener()

    def _apply_transition(self, transition: Callable[[], None]) -> None:
        with self._record:
            transition()
            self._status = None
            self._advance_state()

    def _can_lease(self) -> bool:
        job = self.job
        return job.state == "training" or (job.state == "running" and not is_timed_out(job))

    def _list_queued_trials(self) -> list[StoredTrial]:
        """Return the queued trials by ascending progress and then by age, with the `extra` role last."""
        pending = self._record.pending_trials.values()
        queued = (trial for trial in pending if trial.state == "queued" and not is_blocked(trial))
        return sorted(queued, key=lambda t: (t.role == "extra", self._trial_progress.get(t.number, 0)))

    def _get_sampler(self) -> Sampler:
        self._sampler = self._sampler or Sampler(self._store, self.job)
        return self._sampler

    def _add_cost(self, trial: StoredTrial) -> StoredTrial:
        """Return `trial` with its estimated cost, which is unknown if it was queued before preparation."""
        if trial.level or trial.role == "supernet":
            return trial
        cost = self._get_sampler().estimate_cost(trial.encoding)
        return trial.model_copy(update={name: getattr(cost, name) for name in COST_NAMES})

    def _propose_trials(self, max_count: int) -> list[StoredTrial]:
        """Return up to `max_count` new trials, without storing them. Sampling stops after `BATCH_SECONDS`."""
        sampler, job, trials = self._get_sampler(), self.job, list[StoredTrial]()
        sampler.load_new_results()
        deadline = time.monotonic() + BATCH_SECONDS
        while trial := sampler.create_next_trial(job, self._record.trial_count + len(trials) + 1):
            trials.append(trial)
            job = job.model_copy(update={"sampled": job.sampled + (trial.level == 0)})
            if len(trials) == max_count or time.monotonic() > deadline:
                break
        if not trials:
            with self._record:
                is_exhausted = can_add_architecture(job) or job.spec.halving.levels > 1
                self._exhausted_at_count = sampler.result_count if is_exhausted else None
                self._advance_state()
        return trials

    def _lease_trials(self, trials: Sequence[StoredTrial], durations: Sequence[float]) -> list[StoredTrial]:
        """Store `trials` if the job still accepts them, and return those that got a lease of `durations`."""
        with self._record:
            job, pending, duration_iterator = self.job, self._record.pending_trials, iter(durations)
            if trials[0].number <= self._record.trial_count:
                trials = [t for t in trials if t.number in pending and pending[t.number].state == "queued"]
            elif job.state != "running" or not self._can_lease():
                self._sampler, trials = None, []
            if not trials or not self._can_lease():
                return []
            stored_trials = self._record.write(*(_start_trial(job, t, duration_iterator) for t in trials))
            leased = [trial for trial in stored_trials if trial.state == "running"]
            self._record.lease_renewal_times |= {trial.number: time.monotonic() for trial in leased}
            if len(leased) < len(stored_trials):
                self._advance_state()
            return leased

    def _get_leased_trial(self, number: int, lease: str) -> StoredTrial:
        trial = self._record.get_trial(number)
        if trial.lease != lease:
            raise ConflictError(f"this lease on trial {trial.id} is not the current one")
        return trial

    def _requeue_trial(self, trial: StoredTrial, error: str | None, lease: str | None = None) -> StoredTrial:
        """Queue `trial` again, or fail it if `error` is one lost lease too many.

        `lease` stays valid until the trial is leased again.
        """
        is_checkpointed = trial.role != "search"
        lost_count = trial.lost_leases + 1 if error else 0 if is_checkpointed else trial.lost_leases
        changes = {"state": "queued", "lost_leases": lost_count, "lease": lease}
        if lost_count >= (MAX_LOST_SLICES if is_checkpointed else MAX_LOST_LEASES):
            changes.update(state="failed", lease=None, error=f"lost its worker {lost_count} times: {error}")
        (trial,) = self._record.write(trial.model_copy(update=changes))
        if error:
            fields = {"job": trial.job, "trial": trial.id, "error": error}
            log.warning("trial %s lost its worker: %s", trial.id, error, extra=fields)
        if not is_checkpointed:
            self._trial_progress.pop(trial.number, None)
        self._advance_state()
        return trial

    def _advance_state(self) -> None:
        """Apply a state transition that is due, and discard the in-memory state that is no longer needed."""
        record, exhausted_at_count = self._record, self._exhausted_at_count
        # Without promotions, later results cannot give an exhausted sampler further trials.
        is_current = exhausted_at_count == record.finished_count or self.job.spec.halving.levels == 1
        self._state_machine.advance_state(is_exhausted=exhausted_at_count is not None and is_current)
        for number in record.lease_renewal_times.keys() - record.pending_trials.keys():
            del record.lease_renewal_times[number]
            self._trial_progress.pop(number, None)
        if self.job.state not in ("running", "paused"):
            self._sampler = None


def _failed_by_timeout(job: Job) -> bool:
    """Return whether `job` failed only because no trial had completed when its time budget ran out.

    The clock stops when a job ends, so a job that failed earlier still has time left.
    """
    is_internal_error = (job.error or "").startswith(INTERNAL_ERROR_PREFIX)
    return job.state == "failed" and is_timed_out(job) and not is_internal_error


def _start_trial(job: Job, trial: StoredTrial, lease_durations: Iterator[float]) -> StoredTrial:
    """Return `trial` with a lease of the next of `lease_durations`, unless it is cached or over a limit."""
    if violations := job.describe_violations(trial):
        return trial.model_copy(update={"state": "rejected", "error": violations})
    if trial.cached:
        return trial
    lease = {"lease": secrets.token_hex(16), "lease_seconds": next(lease_durations)}
    return trial.model_copy(update={"state": "running", "started_at": datetime.now(UTC), **lease})
