"""Bounds how many search trials of a job keep their weights."""

from collections import Counter

from nasmith.schemas.job import Job
from nasmith.schemas.trial import KEPT_WEIGHTS_PER_LEVEL, PENDING_STATES
from nasmith_master.storage.artifacts import ArtifactStore
from nasmith_master.storage.database import JobStore
from nasmith_master.storage.rows import StoredTrial


def prune_weights(files: ArtifactStore, store: JobStore, job: Job) -> list[StoredTrial]:
    """Delete the weights of all but the best finished trials of each level. Return those, best first."""
    trials = (store.get_trial(job.id, number) for number in files.list_trial_numbers(job.id, "weights"))
    finished = [trial for trial in trials if trial.role == "search" and trial.state not in PENDING_STATES]
    finished.sort(key=lambda trial: -job.get_score(trial.metrics) if trial.metrics else 0)
    kept_trials, level_counts = [], Counter[int]()
    for trial in finished:
        if trial.state == "completed" and level_counts[trial.level] < KEPT_WEIGHTS_PER_LEVEL:
            level_counts[trial.level] += 1
            kept_trials.append(trial)
        else:
            files.get_path(trial, "weights").unlink(missing_ok=True)
    return kept_trials
