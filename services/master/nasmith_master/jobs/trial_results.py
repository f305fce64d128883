"""Applies the result in a tell to its trial."""

from nasmith.agents import Candidate
from nasmith.errors import SpecError
from nasmith.jobs.views import get_task_view
from nasmith.schemas.cost import COST_NAMES
from nasmith.schemas.job import Job
from nasmith.schemas.resolved import ResolvedJob
from nasmith.schemas.trial import PENDING_STATES, SubnetResult, Tell
from nasmith_master.errors import ConflictError
from nasmith_master.jobs.record import create_trial
from nasmith_master.storage.rows import StoredTrial


def apply_trial_result(job: Job, trial: StoredTrial, tell: Tell) -> list[StoredTrial]:
    """Return the trials to store for `tell`, the updated `trial` first. A repeated tell gives none."""
    if trial.state == "cancelled":
        # An external trainer may miss the stop signal at the deadline, so its late result is accepted.
        if not job.spec.external or job.state == "cancelled":
            raise ConflictError(f"trial {trial.id} was cancelled")
    elif trial.state not in PENDING_STATES:
        return []
    changes = {name: value for name in COST_NAMES if (value := getattr(tell, name)) is not None}
    if trial.latency_measured:  # a tell's latency is only an estimate
        changes.pop("latency_ms", None)
    changes |= {"metrics": tell.metrics, "reward": tell.reward, "curve": tell.curve}
    trial = trial.model_copy(update=changes)
    violations = job.describe_violations(trial)
    if trial.role == "supernet" and not tell.error:
        return _complete_supernet(job, trial, tell.found)
    if tell.reward is None and not tell.error and not violations:
        raise SpecError("give `reward` or `error`")
    if trial.role != "search" and not tell.error:
        if not (test := tell.test):
            raise SpecError(f"`test` is required in the result of a trial with role={trial.role}")
        data = get_task_view(ResolvedJob.from_job(job), trial.task).data
        metrics = test.metrics if data.held_out_split == "test" else None
        changes = {"test_metrics": metrics, "epochs": test.epochs, "hits": test.hits, "spread": test.spread}
        trial = trial.model_copy(update=changes)
        trial = tell.weights_source.apply_to(trial) if tell.weights_source else trial
    state = "failed" if tell.error else "rejected" if violations else "completed"
    return [trial.model_copy(update={"state": state, "error": tell.error or violations or None})]


def _complete_supernet(job: Job, supernet: StoredTrial, subnets: list[SubnetResult]) -> list[StoredTrial]:
    """Return the `supernet` trial as completed, followed by a new completed trial for each of `subnets`."""
    if [subnet.task for subnet in subnets] != job.tasks:
        raise SpecError(f"`found` must have one subnet for each of {', '.join(job.tasks)}, in that order")
    return [supernet.model_copy(update={"state": "completed"})] + [
        create_trial(job, number, Candidate(subnet.encoding, subnet.key), state="completed", **dict(subnet))
        for number, subnet in enumerate(subnets, supernet.number + 1)
    ]
