"""Chooses a job's next trial, and keeps its agent and successive halving in sync with the database."""

import json
from contextlib import suppress
from typing import Any

from nasmith.agents import Candidate, Result
from nasmith.agents.moves import select_starts
from nasmith.errors import SpecError
from nasmith.jobs.ranking import is_preferred
from nasmith.jobs.sizing import get_search_constraints
from nasmith.schemas.cost import COST_NAMES, Cost, add_latency_estimate
from nasmith.schemas.job import Job
from nasmith.schemas.trial import Trial, format_trial_id
from nasmith.search.loop import Search
from nasmith.search.reward import compute_reward, smooth_reward
from nasmith.search.successive_halving import ProxyResult, SuccessiveHalving
from nasmith.space import Encoding, Space, create_job_space
from nasmith_master.errors import NotFoundError
from nasmith_master.jobs.record import create_trial
from nasmith_master.jobs.termination import can_add_architecture, get_search_deadline, get_search_progress
from nasmith_master.storage.database import JobStore
from nasmith_master.storage.rows import FinishedTrialRow, StoredTrial

SNAPSHOT_INTERVAL = 100
"""The number of results between two snapshots of the agent."""
MAX_WARM_START_RESULTS = 2000
FINAL_PHASE_TRIALS = 2.0
"""Promotion quotas are lifted once the remaining time is shorter than this many trials of the top level."""


def load_warm_start_results(store: JobStore, job_id: str, space: Space[Any]) -> list[Any]:
    """Return the best level 0 results of job `job_id` that are in `space`, as `[encoding, reward]` pairs."""
    try:
        trials, results = store.list_best_at_level(store.get_job(job_id).id, 0, MAX_WARM_START_RESULTS), []
    except NotFoundError as error:
        raise SpecError(f"warm_start: {error}") from error
    for trial in sorted(trials, key=lambda trial: trial.number):
        with suppress(SpecError):
            results.append([space.parse(trial.encoding), trial.reward])
    if not results:
        raise SpecError(f"warm_start: job {job_id} has no completed trial in this job's space")
    return results


def _to_candidate(trial: Trial | FinishedTrialRow) -> Candidate:
    cost = Cost(trial.params, trial.macs, trial.latency_ms)
    return Candidate(trial.encoding, trial.key, cost, trial.note, trial.cached)


class Sampler:
    """Creates a job's search trials. It reads results only from the database, so a restart changes nothing.

    Not thread-safe. Discard it if a trial that it returned could not be stored.
    """

    def __init__(self, store: JobStore, job: Job) -> None:
        self._store, self._job, self._spec = store, job, job.spec
        self._space = create_job_space(job.spec, job.problem)
        starts = select_starts(self._space, get_search_constraints(job.spec), self.estimate_cost)
        start_keys = [
            self._space.key(start) for start in starts if is_preferred(job.spec, self._space, start)
        ]
        self._halving = SuccessiveHalving(job.spec, start_keys)
        self._has_promotions = job.spec.halving.levels > 1
        self._proxy_trials: list[FinishedTrialRow] = []
        """The finished trials of level 0 that rebuilding the agent needs. Only promotions cause rebuilds."""
        self._unreported_trials: list[FinishedTrialRow] = []
        """The finished trials of level 0 that the agent has not been told."""
        self._scored_trials: dict[tuple[str, int], FinishedTrialRow] = {}
        self._trial_seconds: dict[int, float] = {}
        """The moving average of the trial duration, by level."""
        self.result_count = 0
        """The number of finished trials read so far."""
        self._search: Search | None = None
        self._revision = self._results_since_snapshot = 0
        # Pending trials are read before results, so a trial that finishes in between is not missed.
        self._pending_candidates = {}
        for trial in store.list_pending_trials(job.id):
            if trial.level:
                self._halving.mark_promoted(trial.key, trial.level)
            else:
                self._pending_candidates[trial.key] = _to_candidate(trial)

    def estimate_cost(self, encoding: Encoding) -> Cost:
        return add_latency_estimate(self._space.cost(encoding), self._job.latency_model)

    def add_pending(self, encoding: Encoding) -> None:
        """Register `encoding`, which the user has queued, so that the agent does not propose it."""
        candidate = self._create_candidate(encoding)
        self._pending_candidates[candidate.key] = candidate
        if self._search:
            self._search.add_pending(candidate)

    def load_new_results(self) -> None:
        for trial in self._store.iterate_finished_rows(self._job.id, after=self.result_count):
            self.result_count += 1
            if trial.level:
                self._halving.mark_promoted(trial.key, trial.level)
            else:
                self._unreported_trials.append(trial)
                self._pending_candidates.pop(trial.key, None)
            if (
                trial.state == "completed"
                and trial.reward is not None
                and not trial.cached
                and self._has_promotions
            ):
                self._record_reward(trial, trial.reward)

    def create_next_trial(self, job: Job, number: int) -> StoredTrial | None:
        """Return trial `number` of `job`: a promotion if one is due, or else the agent's proposal, if any."""
        can_add = can_add_architecture(job)
        if promotion := self._create_promotion(job, number, is_final_phase=not can_add):
            return promotion
        if not can_add:
            return None
        if not (candidate := self._propose_candidate(get_search_progress(job))):  # the space is exhausted
            return self._create_promotion(job, number, is_final_phase=True)
        agent_output = [candidate.encoding, candidate.note and dict(candidate.note)]
        json.dumps(agent_output, allow_nan=False, ensure_ascii=False).encode()  # raises unless storable
        cached_result = self._get_cached_result(candidate) if candidate.repeat else {}
        return create_trial(job, number, candidate, **cached_result)

    def _create_candidate(self, encoding: Encoding) -> Candidate:
        return Candidate(encoding, self._space.key(encoding), self.estimate_cost(encoding))

    def _get_cached_result(self, candidate: Candidate) -> dict[str, Any]:
        """Return the trial fields that the repeated `candidate` copies from the first trial with its key."""
        (original,) = self._store.find_trials_by_key(self._job.id, candidate.key, 1)
        result = original.model_dump(include={"state", "reward", "metrics", "error", *COST_NAMES})
        if original.state == "completed" and (macs := original.macs) and not self._spec.external:
            # The network is the same, but the reward may depend on its encoding.
            result["reward"] = compute_reward(
                self._spec.reward, original.metrics, macs, self._space, candidate.encoding
            )
        return {**result, "cached": True}

    def _create_promotion(self, job: Job, number: int, *, is_final_phase: bool) -> StoredTrial | None:
        """Return trial `number` for an architecture that is due at a level that fits in the remaining time.

        With `is_final_phase`, the levels' promotion quotas do not apply.
        """
        remaining_seconds = get_search_deadline(job) - job.elapsed
        durations = [self._trial_seconds.get(0, 0.0)]
        for level in range(1, job.spec.halving.levels):
            durations.append(self._trial_seconds.get(level, durations[-1] * job.spec.halving.factor))
        max_level = max((i for i, seconds in enumerate(durations) if seconds <= remaining_seconds), default=0)
        is_final_phase |= remaining_seconds < FINAL_PHASE_TRIALS * durations[-1]
        if not (promotion := self._halving.get_next_promotion(max_level, is_finishing=is_final_phase)):
            return None
        key, level = promotion
        self._halving.mark_promoted(key, level)
        parent = self._scored_trials[key, level - 1]
        parent_id = format_trial_id(job.id, parent.number)
        return create_trial(job, number, _to_candidate(parent), note=None, level=level, parent=parent_id)

    def _propose_candidate(self, progress: float) -> Candidate | None:
        """Tell the agent the new results, and ask it for a candidate at the search's `progress` fraction."""
        new_trials, self._unreported_trials = self._unreported_trials, []
        if self._search is None or self._revision != self._halving.revision:
            self._search = self._rebuild_search(self._proxy_trials + new_trials)
            self._revision, self._results_since_snapshot = self._halving.revision, 0
        else:
            for trial in new_trials:
                self._search.tell(self._to_result(trial))
            self._results_since_snapshot += len(new_trials)
        if self._has_promotions:
            self._proxy_trials += new_trials
        if self._results_since_snapshot >= SNAPSHOT_INTERVAL:
            self._results_since_snapshot = 0
            if (snapshot := self._search.snapshot()) is not None:
                self._store.save_snapshot(self._job.id, snapshot)
        candidate = self._search.ask(progress)
        if candidate and candidate.note and isinstance(predicted := candidate.note.get("predicted"), float):
            note = {**candidate.note, "predicted": self._halving.to_proxy_reward(predicted)}
            candidate = candidate._replace(note=note)
        if candidate and not candidate.repeat:
            self._pending_candidates[candidate.key] = candidate
        return candidate

    def _record_reward(self, trial: FinishedTrialRow, reward: float) -> None:
        self._scored_trials[trial.key, trial.level] = trial
        if trial.started_at and trial.finished_at:
            seconds = (trial.finished_at - trial.started_at).total_seconds()
            self._trial_seconds[trial.level] = (self._trial_seconds.get(trial.level, seconds) + seconds) / 2
        if trial.level:
            self._halving.add_promoted_result(
                trial.key, trial.level, smooth_reward(self._spec.reward, reward, trial.metrics)
            )
        else:
            result = ProxyResult.from_metrics(self._spec.reward, reward, trial.metrics, trial.params)
            self._halving.add_proxy_result(trial.key, result)

    def _to_result(self, trial: FinishedTrialRow) -> Result:
        """Return the agent's result for `trial`. With promotions, it has the calibrated reward."""
        is_calibrated = self._has_promotions and trial.state == "completed"
        reward = self._halving.get_calibrated_reward(trial.key) if is_calibrated else trial.reward
        return Result(_to_candidate(trial), reward)

    def _rebuild_search(self, trials: list[FinishedTrialRow]) -> Search:
        """Return a new search that has replayed the warm start results and `trials`."""
        spec, agent, limits = self._spec, self._spec.agent, get_search_constraints(self._spec)
        search = Search(
            self._space, agent.name, agent.settings, seed=spec.seed, limits=limits, cost=self.estimate_cost
        )
        warm_start = self._store.load_agent_data(self._job.id, "borrowed") or ()
        results = [Result(self._create_candidate(e), reward, borrowed=True) for e, reward in warm_start]
        results += map(self._to_result, trials)
        snapshot = self._store.load_agent_data(self._job.id, "snapshot")
        search.restore(results, self._pending_candidates.values(), snapshot)
        return search
