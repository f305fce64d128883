"""The in-memory record of one job: its row, its pending trials and the counts derived from them."""

import logging
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

from nasmith.agents import Candidate
from nasmith.schemas.job import FINISHED_STATES, Job
from nasmith.schemas.trial import PENDING_STATES, format_trial_id
from nasmith.storable import escape_text
from nasmith_master.storage.database import JobStore
from nasmith_master.storage.parsing import parse_job
from nasmith_master.storage.rows import StoredTrial

log = logging.getLogger(__name__)


def create_trial(job: Job, number: int, candidate: Candidate, **overrides: Any) -> StoredTrial:
    """Return the queued trial `number` of `job` for `candidate`, with `overrides` applied to its fields."""
    return StoredTrial(
        id=format_trial_id(job.id, number),
        job=job.id,
        number=number,
        state="queued",
        encoding=candidate.encoding,
        key=candidate.key,
        # All trials get the same batches, so the batch order adds no noise to their differences.
        seed=job.spec.seed,
        params=candidate.cost.params,
        macs=candidate.cost.macs,
        latency_ms=candidate.cost.latency_ms,
        note=dict(candidate.note) if candidate.note else None,
    ).model_copy(update=overrides)


class JobRecord:
    """A write-through cache of one job. The context manager holds its lock; reading `job` needs no lock."""

    def __init__(self, store: JobStore, job: Job, on_change: Callable[[], None]) -> None:
        self.store, self._on_change, self._lock = store, on_change, threading.RLock()
        self.elapsed = job.elapsed
        """The job's clock in seconds. Each write stores it."""
        self._load(job)

    def _load(self, job: Job) -> None:
        self.pending_trials = {trial.number: trial for trial in self.store.list_pending_trials(job.id)}
        self.lease_renewal_times = dict.fromkeys(self.pending_trials, time.monotonic())
        """By trial number. They are not stored, so a restart or a database outage renews every lease."""
        self._stored_job, self._needs_reload = job, False

    def __enter__(self) -> None:
        """Acquire the lock. After a failed write, which may have been committed, also reload the record."""
        self._lock.acquire()
        if self._needs_reload:
            try:
                self._load(self.store.get_job(self._stored_job.id, for_update=True))
            except BaseException:
                self._lock.release()
                raise
            self._on_change()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    @property
    def job(self) -> Job:
        return self._stored_job.model_copy(update={"elapsed": self.elapsed})

    @property
    def unsaved_seconds(self) -> float:
        return self.elapsed - self._stored_job.elapsed

    @property
    def trial_count(self) -> int:
        return sum(self._stored_job.trials.values())

    @property
    def finished_count(self) -> int:
        return self.trial_count - len(self.pending_trials)

    def get_trial(self, number: int) -> StoredTrial:
        return self.pending_trials.get(number) or self.store.get_trial(self._stored_job.id, number)

    def write(self, *trials: StoredTrial, **job_changes: Any) -> Sequence[StoredTrial]:
        """Store the new or changed `trials` and `job_changes` atomically. Return the stored trials."""
        job, trial_count, now = self.job, self.trial_count, datetime.now(UTC)
        state_counts, sequence = Counter(job.trials), self.finished_count
        done_count, sampled_count = job.done, job.sampled
        best_results = [] if job.best_reward is None else [(job.best_level, job.best_reward)]
        stored_trials = []
        for trial in trials:
            previous = [(self.get_trial(trial.number), -1)] if trial.number <= trial_count else []
            for version, sign in [(trial, 1), *previous]:
                state_counts[version.state] += sign
                if version.level == 0:
                    # A candidate that is rejected before training does not count against the trial budget.
                    has_result = version.state == "failed" or version.reward is not None
                    done_count += sign * has_result
                    sampled_count += sign * (has_result or version.state in PENDING_STATES)
            if trial.state not in PENDING_STATES and trial.sequence is None:
                sequence += 1
                trial = trial.model_copy(update={"sequence": sequence, "finished_at": now, "progress": None})
            is_ranked = trial.role in ("search", "winner") and trial.task in (None, *job.tasks[:1])
            if trial.state == "completed" and trial.reward is not None and is_ranked:
                best_results.append((trial.level, trial.reward))
            stored_trials.append(trial)
        changes = dict[str, Any](trials=dict(+state_counts), done=done_count, sampled=sampled_count)
        if best_results:
            changes["best_level"], changes["best_reward"] = max(best_results)
        changes |= job_changes
        if changes.get("state") in FINISHED_STATES:
            changes["finished_at"] = now
        if error := changes.get("error"):
            changes["error"] = escape_text(error)
        job = job.model_copy(update=changes)
        if job_changes.keys() & {"spec", "result"}:
            parse_job(job.model_dump())  # `model_copy` does not validate
        new_trials = [trial for trial in stored_trials if trial.number > trial_count]
        changed_trials = [trial for trial in stored_trials if trial.number <= trial_count]
        self._needs_reload = True
        self.store.save_job(self._stored_job, job, new_trials, changed_trials)
        self._stored_job, self._needs_reload = job, False
        for trial in stored_trials:
            if trial.state in PENDING_STATES:
                self.pending_trials[trial.number] = trial
            elif self.pending_trials.pop(trial.number, None) or trial.number > trial_count:
                fields = {"job": job.id, "trial": trial.id, "state": trial.state, "reward": trial.reward}
                log.info("trial %s is %s", trial.id, trial.state, extra=fields | {"error": trial.error})
        if "state" in job_changes:
            fields = {"job": job.id, "state": job.state, "error": job.error}
            # If the caller fails the job from an `except` block, that exception's traceback is logged.
            cause = sys.exception() if job.state == "failed" else None
            level = logging.WARNING if cause else logging.INFO
            log.log(level, "job %s is %s", job.id, job.state, extra=fields, exc_info=cause)
        if trials or "state" in job_changes:
            self._on_change()
        return stored_trials
