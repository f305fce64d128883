"""The transitions between a job's states.

preparing -> running -> measuring -> planning -> training -> timing -> completed

`measuring` screens trials for a latency limit, and the next three states occur only with final training.
"""

from typing import Any

from nasmith.agents import Candidate
from nasmith.errors import NasmithError
from nasmith.jobs.comparison import compare_models
from nasmith.jobs.defaults import resolve_job_defaults
from nasmith.jobs.final_rounds import is_blocked, resizes_finalists, select_leader
from nasmith.jobs.strategies import MAX_TIMED_TRIALS, get_strategy
from nasmith.jobs.views import get_task_view
from nasmith.pyramid.defaults import list_settings_notes
from nasmith.schemas.cost import Cost
from nasmith.schemas.job import JobState
from nasmith.schemas.resolved import ResolvedJob
from nasmith.schemas.worker import FinalTrainingPlan, PreparationResult, StageReport
from nasmith_master.errors import ConflictError
from nasmith_master.jobs.record import JobRecord, create_trial
from nasmith_master.jobs.termination import (
    can_add_architecture,
    describe_search_failure,
    is_search_finished,
    is_timed_out,
)
from nasmith_master.storage.rows import StoredTrial


class JobStateMachine:
    """Writes state transitions to a `JobRecord`. The caller must hold the record's lock."""

    def __init__(self, record: JobRecord) -> None:
        self._record, self._store = record, record.store

    def pause(self) -> None:
        if (state := self._require_unfinished("pause")) != "paused":
            self._record.write(state="paused", paused_in=state)

    def resume(self) -> None:
        if self._require_unfinished("resume") == "paused":
            self._record.write(state=self._record.job.paused_in, paused_in=None)

    def cancel(self) -> None:
        if self._record.job.state != "cancelled":
            self._require_unfinished("cancel")
            self._stop_trials("cancelled")

    def fail(self, error: str) -> None:
        if not self._record.job.finished:
            self._stop_trials("failed", error=error)

    def advance_state(self, *, is_exhausted: bool) -> None:
        """End the search or final training if it is finished. `is_exhausted` is the sampler's state."""
        job = self._record.job
        spec = job.spec
        if job.state == "running" and is_search_finished(job, is_exhausted=is_exhausted):
            if error := describe_search_failure(job, self._store):
                self.fail(error)
            elif resizes_finalists(job):
                self._finish_search()
            elif spec.limits.latency_ms and get_strategy(spec).accepts_trials and not spec.external:
                self._stop_trials("measuring")
            else:
                self._finish_search()
        elif job.state == "training":
            self._advance_final_training()

    def apply_report(self, report: StageReport, worker_count: int) -> None:
        """Apply the result or error in `report`, if any. `worker_count` is used to size the job's trials."""
        if report.error:
            self.fail(report.error)
        elif report.stage == "preparing" and report.prepared:
            self._finish_preparing(report.prepared, worker_count)
        elif report.stage == "measuring" and report.latencies is not None:
            self._finish_measuring(report.latencies)
        elif report.stage == "planning" and report.planned:
            self._finish_planning(report.planned)
        elif report.stage == "timing" and report.latencies is not None:
            self._finish_timing(report.latencies)

    def _require_unfinished(self, action: str) -> JobState:
        """Return the job's state. Raise a `ConflictError` that names `action` if the job is finished."""
        if (job := self._record.job).finished:
            raise ConflictError(f"cannot {action} job {job.id}: it is {job.state}")
        return job.state

    def _stop_trials(self, next_state: JobState, **job_changes: Any) -> None:
        """Cancel the pending trials, and write `next_state` and `job_changes` in the same transaction."""
        trials = [t.model_copy(update={"state": "cancelled"}) for t in self._record.pending_trials.values()]
        self._record.write(*trials, state=next_state, paused_in=None, **job_changes)

    def _finish_search(self, **job_changes: Any) -> None:
        self._stop_trials("planning" if self._record.job.spec.final.enabled else "completed", **job_changes)

    def _finish_preparing(self, prepared: PreparationResult, worker_count: int) -> None:
        job, strategy = self._record.job, get_strategy(self._record.job.spec)
        try:
            spec = resolve_job_defaults(job.spec, prepared, worker_count, job.elapsed)
        except NasmithError as error:
            self.fail(str(error))
            return
        notes = [*prepared.data.notes, *list_settings_notes(spec, prepared.data)]
        changes = dict(prepared, spec=spec, data=prepared.data.model_copy(update={"notes": notes}))
        del changes["space_settings"]
        initial_trials = enumerate(strategy.create_initial_trials(spec, prepared.data.problem), 1)
        trials = [create_trial(job, n, candidate, role=role) for n, (candidate, role) in initial_trials]
        self._record.write(*trials, state="running" if strategy.has_search else "planning", **changes)

    def _finish_measuring(self, latencies: dict[str, float]) -> None:
        """Store `latencies`, given by trial id, and reject at every level the architectures over the limit.

        If the best remaining trial has not been measured, the job stays in `measuring` for another round.
        If none remains, the search resumes with corrected estimates, if its budget allows.
        """
        job, measured_trials, error_ratios = self._record.job, [], [1.0]
        for trial in self._store.list_best_trials(job.id, MAX_TIMED_TRIALS):
            if (latency_ms := latencies.get(trial.id)) is not None:
                violations = job.spec.limits.describe_violations(Cost(latency_ms=latency_ms))
                error_ratios.append(latency_ms / (trial.latency_ms or latency_ms))
                changes = {"state": "rejected", "error": f"measured {violations}"} if violations else {}
                same_key = (
                    t for t in self._store.find_trials_by_key(job.id, trial.key) if t.state == "completed"
                )
                measured_trials += [_set_latency(t, latency_ms).model_copy(update=changes) for t in same_key]
        self._record.write(*measured_trials)
        if not (best := self._store.list_best_trials(job.id, 1)):
            job, no_best = self._record.job, dict[str, Any](best_reward=None, best_level=0)
            if job.latency_model and can_add_architecture(job) and not is_timed_out(job):
                latency_model = job.latency_model.scale_estimates(max(error_ratios))
                self._record.write(state="running", latency_model=latency_model, **no_best)
            else:
                self._stop_trials("failed", error=describe_search_failure(job, self._store), **no_best)
        elif best[0].latency_measured:
            self._finish_search(best_reward=best[0].reward, best_level=best[0].level)

    def _finish_planning(self, plan: FinalTrainingPlan) -> None:
        job, trials = self._record.job, list[StoredTrial]()
        for number, finalist in enumerate(plan.finalists, self._record.trial_count + 1):
            fields = {name: value for name, value in finalist if name != "same_as"}
            note: dict[str, Any] = {
                "same_as": finalist.same_as,
                "round": "comparison" if plan.continues else None,
            }
            note["no_baseline"] = plan.omits_baseline
            fields["note"] = {name: value for name, value in note.items() if value} or None
            fields["latency_measured"] = finalist.latency_ms is not None
            fields |= {"level": job.spec.halving.levels, "epochs": plan.epochs}
            trials.append(create_trial(job, number, Candidate(finalist.encoding, finalist.key), **fields))
        self._record.write(*trials, state="training")

    def _advance_final_training(self) -> None:
        """Start the part of final training that is due, if any, or end it."""
        job, pending = self._record.job, list(self._record.pending_trials.values())
        is_winner_pending = any(trial.role == "winner" for trial in pending)
        unblocked = [] if is_winner_pending else list(filter(is_blocked, pending))
        if pending and not unblocked and not job.count_trials("failed"):
            return  # this runs on every clock tick, so it reads the database only if something is due
        finals = self._store.list_final_trials(job.id)
        failed = (
            t for t in finals if (t.role, t.state) == ("winner", "failed") and t.round != "continuation"
        )
        if failure := next(failed, None):
            self.fail(f"final training failed: {failure.error}")
        elif unblocked:
            self._record.write(*(t.model_copy(update={"epochs": finals[0].epochs}) for t in unblocked))
        elif pending:
            return
        elif leader := select_leader(job, finals):
            candidate = Candidate(leader.encoding, leader.key, leader.cost, {"round": "continuation"})
            fields = {name: getattr(leader, name) for name in ("role", "label", "space", "latency_measured")}
            fields |= {"level": leader.level + 1, "parent": leader.id}
            self._record.write(create_trial(job, self._record.trial_count + 1, candidate, **fields))
        else:
            self._record.write(state="timing")

    def _finish_timing(self, latencies: dict[str, float]) -> None:
        job = ResolvedJob.from_job(self._record.job)
        trials = [
            _set_latency(trial, latencies.get(trial.id)) for trial in self._store.list_final_trials(job.id)
        ]
        finals = [(trial, trial.spread or [int(mask, 16) for mask in trial.hits or ()]) for trial in trials]
        result, *other_results = (
            compare_models(get_task_view(job, task), [(t, e) for t, e in finals if t.task in (None, task)])
            for task in job.tasks
        )
        result.others = other_results
        self._record.write(*trials, state="completed", result=result)


def _set_latency(trial: StoredTrial, latency_ms: float | None) -> StoredTrial:
    """Return `trial` with the measured `latency_ms`, or unchanged if that is None."""
    changes = {} if latency_ms is None else {"latency_ms": latency_ms, "latency_measured": True}
    return trial.model_copy(update=changes)
