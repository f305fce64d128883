"""The search strategies: what differs between a search by trials, a supernet search and plain training."""

from typing import Any

from nasmith.agents import Candidate
from nasmith.errors import SpecError
from nasmith.jobs.sizing import resolve_recipe, resolve_trial_recipe
from nasmith.schemas.data import Problem
from nasmith.schemas.job import WORKER_STAGES, Job
from nasmith.schemas.job_spec import JobSpec, Proxy
from nasmith.schemas.resolved import ResolvedRecipe
from nasmith.schemas.supernet import SupernetConfig
from nasmith.schemas.trial import PENDING_STATES, Role
from nasmith.schemas.worker import PreparationResult
from nasmith.search.loop import parse_agent_config
from nasmith.search.successive_halving import get_level_recipe
from nasmith.space import Space, create_job_space

MAX_TIMED_TRIALS = 20
"""The number of best trials that one `measuring` stage covers. The master and the worker must agree on it."""


class SearchStrategy:
    """Determines how a job obtains the architectures for final training. Instances are stateless."""

    has_search = True
    """Whether a search precedes final training."""
    accepts_trials = False
    """Whether the agent and the user add trials, which the master stops when the search time has elapsed."""
    shares_weights = False
    """Whether trial 1 trains shared weights for all tasks, which initialize each task's winner."""

    def validate_spec(self, spec: JobSpec, space: Space[Any]) -> JobSpec:
        """Return `spec` with the agent's defaults. Raise `SpecError` if it conflicts with this strategy."""
        agent = spec.agent.with_config(parse_agent_config(spec.agent.name, spec.agent.settings))
        return spec.model_copy(update={"agent": agent})

    def has_fixed_length(self, spec: JobSpec) -> bool:
        """Return whether `spec` sets a step or epoch count, so that the job terminates without a budget."""
        return False

    def resolve_proxy(
        self,
        spec: JobSpec,
        space: Space[Any],
        prepared: PreparationResult,
        worker_count: int,
        seconds: float | None,
    ) -> Proxy:
        """Return `spec.proxy` with defaults for `prepared`, `worker_count` and `seconds` of search."""
        return spec.proxy

    def create_initial_trials(self, spec: JobSpec, problem: Problem) -> list[tuple[Candidate, Role]]:
        """Return the candidates for `problem` that are queued after preparation, each with its role."""
        return []

    def get_trial_recipe(self, spec: JobSpec, level: int) -> ResolvedRecipe:
        """Return the recipe that trained the weights of a search trial at the successive halving `level`."""
        return get_level_recipe(spec, level)

    def get_worker_limit(self, job: Job) -> int | None:
        """Return how many workers `job` can use in its current state, or None if the state sets no limit."""
        if job.state in WORKER_STAGES:
            return 1
        return job.count_trials(*PENDING_STATES) - job.blocked if job.state == "training" else None

    def get_worker_demand(self, job: Job, max_count: int) -> int:
        """Return how many workers to provision for `job`. `max_count` bounds that of a search by trials."""
        return self.get_worker_limit(job) or 0


class TrialSearch(SearchStrategy):
    """An agent proposes architectures, and each is trained in a trial of its own."""

    accepts_trials = True

    def resolve_proxy(
        self,
        spec: JobSpec,
        space: Space[Any],
        prepared: PreparationResult,
        worker_count: int,
        seconds: float | None,
    ) -> Proxy:
        return resolve_trial_recipe(spec, space, prepared, worker_count, seconds)

    def get_worker_demand(self, job: Job, max_count: int) -> int:
        # The demand starts during preparation, because new nodes take minutes to start.
        if job.state not in ("preparing", "running"):
            return super().get_worker_demand(job, max_count)
        budget = job.spec.budget.trials
        return (
            min(max_count, max(1, budget - job.sampled + job.count_trials(*PENDING_STATES)))
            if budget
            else max_count
        )


class SupernetSearch(SearchStrategy):
    """One trial trains a supernet and extracts a subnet for each task."""

    shares_weights = True

    def validate_spec(self, spec: JobSpec, space: Space[Any]) -> JobSpec:
        if not space.supports_supernet:
            raise SpecError(f"agent=supernet requires a space such as fbnetv5, not {spec.space.name}")
        if requires_trials(spec) or not spec.data:
            raise SpecError(
                "agent=supernet runs no trials: set `budget.time` or `agent.steps`, and omit "
                "`budget.trials`, `queue`, `warm_start`, `train` and `trainer`"
            )
        if spec.proxy.backbone == "cached" or spec.proxy.space:
            raise SpecError("agent=supernet supports neither `proxy.space` nor proxy.backbone='cached'")
        agent = spec.agent.with_config(SupernetConfig.parse(spec.agent.settings, "agent"))
        data = spec.data.model_copy(update={"task": spec.data.task or "all"})
        halving = spec.halving.model_copy(update={"levels": 1})
        return spec.model_copy(update={"agent": agent, "data": data, "halving": halving})

    def has_fixed_length(self, spec: JobSpec) -> bool:
        return bool(spec.agent.settings["steps"])

    def resolve_proxy(
        self,
        spec: JobSpec,
        space: Space[Any],
        prepared: PreparationResult,
        worker_count: int,
        seconds: float | None,
    ) -> Proxy:
        return resolve_recipe(spec.proxy, space, prepared)

    def create_initial_trials(self, spec: JobSpec, problem: Problem) -> list[tuple[Candidate, Role]]:
        return [(Candidate(create_job_space(spec, problem).sample(lambda _: 1), "supernet"), "supernet")]

    def get_trial_recipe(self, spec: JobSpec, level: int) -> ResolvedRecipe:
        return ResolvedRecipe.from_recipe(spec.proxy, epochs=0.0)  # a subnet has no epoch count

    def get_worker_limit(self, job: Job) -> int | None:
        return 1 if job.state == "running" else super().get_worker_limit(job)


class TrainOnly(SearchStrategy):
    """The architecture in `spec.train` goes directly to final training."""

    has_search = False

    def has_fixed_length(self, spec: JobSpec) -> bool:
        return bool(spec.final.epochs)


def get_strategy(spec: JobSpec) -> SearchStrategy:
    """Return the strategy of `spec`, whose agent name must not be `auto`."""
    if spec.supernet:
        return SupernetSearch()
    return TrialSearch() if spec.train is None else TrainOnly()


def requires_trials(spec: JobSpec) -> bool:
    """Return whether `spec` has a setting that refers to individually trained architectures."""
    return any((spec.external, spec.queue, spec.warm_start, spec.budget.trials, spec.train is not None))
