"""nasmith's agents and proxy training inside Ray Tune.

This module does not start Ray. `nasmith.quiet_ray` configures a local instance that listens only on loopback.
"""

import json
import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.search import Searcher

from nasmith.agents import Candidate, Result
from nasmith.errors import SpecError
from nasmith.schemas.cost import Cost, Limits
from nasmith.schemas.job_spec import JobSpec, Plugin
from nasmith.search.loop import Search
from nasmith.search.reward import compute_reward
from nasmith.space import Space


class AgentSearcher(Searcher):
    """Runs any agent as a Tune searcher. Each trial's config is `{"encoding": ...}`.

    The agent learns from each trial's last result, whether the trial finished or a scheduler stopped it.
    """

    def __init__(
        self,
        space: Space[Any],
        agent: str | Mapping[str, Any] = "surrogate",
        *,
        metric: str | None = None,
        mode: str | None = None,
        limits: Mapping[str, Any] | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(metric=metric, mode=mode)
        plugin, bounds = Plugin.parse(agent, "agent"), Limits.parse(limits or {}, "limits")
        if bounds.latency_ms:
            raise SpecError("limits.latency_ms needs the service, which measures it")
        self._create_search = partial(Search, space, plugin.name, plugin.settings, seed=seed, limits=bounds)
        self._trial_budget = 100  # the budget for schedules such as epsilon, if Tune has no `num_samples`
        self._search: Search | None = self._create_search()
        self._results: list[Result] = []
        self._pending: dict[str, Candidate] = {}

    def set_search_properties(self, metric: str | None, mode: str | None, config: Any, **spec: Any) -> bool:
        self._metric, self._mode = self.metric or metric, self.mode or mode
        if (spec.get("num_samples") or 0) > 0:
            self._trial_budget = spec["num_samples"]
        return True

    def suggest(self, trial_id: str) -> Any:
        search = self._get_search()
        while candidate := search.ask((len(self._results) + len(self._pending)) / self._trial_budget):
            if not candidate.repeat:
                self._pending[trial_id] = candidate
                return {"encoding": candidate.encoding}
            reward = next(result.reward for result in self._results if result.candidate.key == candidate.key)
            self._record_result(Result(candidate, reward))
        return Searcher.FINISHED

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        if candidate := self._pending.pop(trial_id, None):
            reward = None if error or not result else result.get(self.metric)
            sign = -1 if self.mode == "min" else 1
            self._record_result(Result(candidate, None if reward is None else sign * float(reward)))

    def save(self, checkpoint_path: str) -> None:
        state = [self._results, self._pending, self._get_search().snapshot()]
        Path(checkpoint_path).write_text(json.dumps(state))

    def restore(self, checkpoint_path: str) -> None:
        results, pending, snapshot = json.loads(Path(checkpoint_path).read_text())
        self._results = [Result(_parse_candidate(*fields), *rest) for fields, *rest in results]
        self._pending = {trial_id: _parse_candidate(*fields) for trial_id, fields in pending.items()}
        self._search = None
        self._get_search(snapshot)

    def __getstate__(self) -> dict[str, Any]:
        """Exclude the search when Tune pickles the searcher. It is rebuilt from the results."""
        return {**vars(self), "_search": None}

    def _get_search(self, snapshot: Any = None) -> Search:
        if self._search is None:
            self._search = self._create_search()
            self._search.restore(self._results, self._pending.values(), snapshot)
        return self._search

    def _record_result(self, result: Result) -> None:
        self._get_search().tell(result)
        self._results.append(result)


def _parse_candidate(encoding: Any, key: str, cost: list[Any], *rest: Any) -> Candidate:
    return Candidate(encoding, key, Cost(*cost), *rest)


def proxy_trainable(
    job: Mapping[str, Any], *, reports: int = 4
) -> tuple[Space[Any], Callable[[dict[str, Any]], None]]:
    """Return the space of `job`, resolved for its data, and a trainable that runs its proxy training.

    The trainable reports `reward` and the validation metrics `reports` times, evenly spaced.
    """
    from nasmith.jobs.local_job import LocalJob

    local_job = LocalJob(JobSpec.parse(dict(job)))
    return local_job.space, partial(_run_proxy_training, local_job.spec, reports)


def _run_proxy_training(spec: JobSpec, reports: int, config: dict[str, Any]) -> None:
    from nasmith.jobs.local_job import LocalJob

    job, encoding = LocalJob(spec), config["encoding"]
    factory, cost = job.create_trainer_factory(), job.get_cost(encoding)
    trainer = factory.create_trainer(factory.proxy_space, encoding, spec.proxy, spec.seed)
    for report in range(1, reports + 1):
        trainer.run(math.ceil(trainer.total_steps * report / reports))
        metrics = factory.validate(trainer)
        reward = compute_reward(spec.reward, metrics, cost.macs or 0, job.space, encoding)
        tune.report({**metrics, "reward": reward, "params": cost.params, "macs": cost.macs})
