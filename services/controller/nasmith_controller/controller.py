"""Dispatches work to the pool: leases a trial, profiles its network, and runs it on a worker."""

import logging
import threading
import time
from collections import Counter
from contextlib import suppress

from nasmith.client.worker import WorkerClient
from nasmith.errors import NasmithError, UnavailableError, format_exception
from nasmith.jobs.views import create_trial_space
from nasmith.schemas.cost import COST_NAMES, add_latency_estimate
from nasmith.schemas.job import WORKER_STAGES, Job, WorkerStage
from nasmith.schemas.trial import LeasedTrial
from nasmith.schemas.worker import Poll, StageReport
from nasmith.search.profiling import profile_network
from nasmith_controller.node_lock import WeightedSemaphore
from nasmith_controller.pool import Pool, Slot, WorkerLostError
from nasmith_controller.scheduler import RETRY_SECONDS, FairShareScheduler

log = logging.getLogger(__name__)

LEASE_SECONDS = 20
MAX_STAGE_ATTEMPTS = 3
LATENCY_STAGES = ("preparing", "measuring", "planning", "timing")
"""The stages that measure latency. If the job has a latency limit, they get exclusive use of a node."""
BACKOFF_SECONDS = 10
"""How long a worker that has a problem, such as a full disk, gets no work."""
RAY_TIMEOUT_SECONDS = 30


class Controller:
    """Runs one thread that polls the master, one that polls Ray's nodes, and one dispatcher per slot."""

    def __init__(
        self, client: WorkerClient, pool: Pool, stop_event: threading.Event, idle_seconds: float | None
    ) -> None:
        """A worker that no job has needed for `idle_seconds` is stopped, so that its node can be removed.

        `idle_seconds` is None for a private Ray instance, whose size is fixed.
        """
        self._client, self._pool, self._pool_info = client, pool, pool.get_info()
        self._stop_event, self._idle_seconds = stop_event, idle_seconds
        self._scheduler, self._scaling_lock = FairShareScheduler(), threading.Lock()
        self._stage_failure_counts: Counter[tuple[str, str]] = Counter()
        self._leased_trials: dict[Slot, LeasedTrial] = {}
        self._node_locks: dict[str, WeightedSemaphore] = {}
        self._ray_responded_at = time.monotonic()

    def run(self) -> None:
        """Dispatch work until `stop_event` is set or Ray times out, then release the leased trials."""
        self._start_dispatchers(self._pool.slots)
        for target in (self._poll_jobs, self._poll_nodes):
            threading.Thread(target=target, name="poll", daemon=True).start()
        try:
            while not self._stop_event.wait(RETRY_SECONDS):
                if time.monotonic() - self._ray_responded_at > RAY_TIMEOUT_SECONDS:
                    raise UnavailableError(f"Ray has not responded for {RAY_TIMEOUT_SECONDS} s")
        finally:
            self._stop_event.set()
            self._client.retry_timeout = 0
            for trial in list(self._leased_trials.values()):
                with suppress(NasmithError):
                    self._client.release(trial)

    def _poll_jobs(self) -> None:
        while not self._stop_event.is_set():
            try:
                response = self._client.poll_jobs(Poll(pool=self._pool_info, version=self._scheduler.version))
                self._scheduler.update_jobs(response)
            except NasmithError as error:
                self._wait_and_log(error)

    def _poll_nodes(self) -> None:
        while not self._stop_event.wait(RETRY_SECONDS):
            try:
                self._start_dispatchers(self._pool.sync_nodes())
                self._ray_responded_at = time.monotonic()
                if (pool_info := self._pool.get_info()) != self._pool_info:
                    self._pool_info = pool_info
                    log.info("the pool has %d workers", pool_info.workers, extra=pool_info.model_dump())
                if self._idle_seconds is not None:
                    self._pool.request_workers(self._scheduler.get_worker_demand(pool_info))
            except Exception as error:
                self._wait_and_log(error)

    def _start_dispatchers(self, slots: list[Slot]) -> None:
        for node_id, count in Counter(slot.node_id for slot in slots).items():
            self._node_locks[node_id] = WeightedSemaphore(count)
        for slot in slots:
            threading.Thread(target=self._run_dispatcher, args=[slot], name="dispatch", daemon=True).start()

    def _run_dispatcher(self, slot: Slot) -> None:
        last_used_at = time.monotonic()
        while not self._stop_event.is_set() and slot.is_node_alive:
            version = self._scheduler.version
            try:
                if self._scale_slot(slot, time.monotonic() - last_used_at) and self._dispatch_work(slot):
                    last_used_at = time.monotonic()
                else:
                    self._scheduler.wait_for_change(version)
            except Exception as error:
                self._wait_and_log(error)
                self._stop_event.wait(BACKOFF_SECONDS if slot.problem else 0)

    def _scale_slot(self, slot: Slot, unused_seconds: float) -> bool:
        """Start or stop the actor of `slot` according to the demand, and return whether it may get work.

        A running actor is kept until `unused_seconds` reaches the idle timeout.
        """
        if self._idle_seconds is None or (slot.has_actor and unused_seconds < self._idle_seconds):
            return True
        with self._scaling_lock:
            peers = (peer for peer in self._pool.slots if peer is not slot and peer.device == slot.device)
            running_count = sum(peer.has_actor and not peer.problem for peer in peers)
            is_needed = self._scheduler.get_worker_demand(self._pool_info)[slot.device] > running_count
            slot.start_actor() if is_needed else slot.stop_actor()
        return is_needed

    def _wait_and_log(self, error: Exception) -> None:
        """Wait `RETRY_SECONDS`, then log `error` unless the controller is stopping."""
        if not self._stop_event.wait(RETRY_SECONDS):
            is_expected = isinstance(error, NasmithError | WorkerLostError) and not error.__cause__
            log.warning("%s", format_exception(error), exc_info=None if is_expected else error)

    def _dispatch_work(self, slot: Slot) -> bool:
        """Run one stage or trial on `slot`, trying jobs in the scheduler's order. Return whether one ran."""
        slot.wait_until_ready()  # so that a worker that died while idle does not cost a trial its lease
        tried_ids: set[str] = set()
        while True:
            with self._scheduler.claim_job(slot.device, self._pool_info, tried_ids) as job:
                if job is None:
                    return False
                tried_ids.add(job.id)
                measures_latency = job.state in LATENCY_STAGES and job.spec.limits.latency_ms is not None
                lock = self._node_locks[slot.node_id]
                share = self._scheduler.get_node_share(job, self._pool_info, lock.capacity)
                with lock.acquire(lock.capacity if measures_latency else share):
                    if job.state in WORKER_STAGES:
                        self._run_stage(slot, job, job.state)
                        return True
                    if self._run_trial(slot, job, share):
                        return True

    def _run_trial(self, slot: Slot, job: Job, worker_count: int) -> bool:
        """Run a trial of `job` on `slot`, with `worker_count` workers' cores. Return whether it had one."""
        slot.load_job(job)  # before the lease, so that a node that cannot load the data fails no trial
        version = self._scheduler.version
        trial = None if self._stop_event.is_set() else self._client.ask(job.id, lease_seconds=LEASE_SECONDS)
        if trial is None:
            self._scheduler.mark_exhausted(job, version)
            return False
        self._leased_trials[slot] = trial
        try:
            with self._client.keep_alive(trial):
                profiled_trial = self._profile_trial(job, trial)
            if profiled_trial:
                slot.run_trial(job, profiled_trial, worker_count)
        except WorkerLostError as error:
            if not self._stop_event.is_set():
                self._client.release(trial, str(error))
            if slot.problem:
                raise
        finally:
            del self._leased_trials[slot]
        return True

    def _profile_trial(self, job: Job, trial: LeasedTrial) -> LeasedTrial | None:
        """Return `trial` with its profiled cost, or None after telling the master why it cannot run."""
        try:
            cost = profile_network(create_trial_space(job, trial), trial.encoding)
        except Exception as error:
            self._client.tell(trial, error=f"the network could not be built: {format_exception(error)}")
            return None
        cost = add_latency_estimate(cost, job.latency_model)
        costs = {name: getattr(cost, name) for name in COST_NAMES}
        trial = trial.model_copy(update=costs)
        if job.describe_violations(trial):
            self._client.tell(trial, **costs)
            return None
        return trial

    def _run_stage(self, slot: Slot, job: Job, stage: WorkerStage) -> None:
        """Run `stage` of `job` on `slot`. The job fails after `MAX_STAGE_ATTEMPTS` lost workers."""
        try:
            slot.run_stage(job)
        except WorkerLostError as error:
            self._stage_failure_counts[job.id, stage] += 1
            if self._stage_failure_counts[job.id, stage] >= MAX_STAGE_ATTEMPTS:
                message = f"{stage} failed {MAX_STAGE_ATTEMPTS} times: {error}"
                self._client.report_stage(job.id, StageReport(stage=stage, error=message))
            raise
