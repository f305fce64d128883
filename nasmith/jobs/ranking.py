"""Selects the winner of a finished search."""

from collections.abc import Sequence
from typing import Any

from nasmith.schemas.job_spec import JobSpec
from nasmith.schemas.trial import Trial
from nasmith.search.reward import smooth_reward
from nasmith.space import Encoding, Space


def is_preferred(spec: JobSpec, space: Space[Any], encoding: Encoding) -> bool:
    """Return whether `encoding` ranks first among level 0 results, whatever the others' rewards.

    A linear probe ranks one model's variants well, but overrates small models at large input sizes. Only
    fine-tuning can therefore displace the model of the first start.
    """
    families = space.list_start_families() if spec.proxy.method == "probe" else ()
    return not families or space.cost(encoding).family == space.cost(families[0][0]).family


def rank_trials(spec: JobSpec, space: Space[Any], trials: Sequence[Trial]) -> list[Trial]:
    """Return the completed `trials` by descending level, and then by descending smoothed reward."""

    def get_rank(trial: Trial) -> tuple[int, bool, float]:
        is_first = trial.level > 0 or is_preferred(spec, space, trial.encoding)
        return trial.level, is_first, smooth_reward(spec.reward, trial.reward or 0, trial.metrics)

    return sorted(trials, key=get_rank, reverse=True)


def select_winner(spec: JobSpec, space: Space[Any], trials: Sequence[Trial]) -> Trial:
    """Return the best of `trials`, among those with a measured latency if there are any."""
    return max(rank_trials(spec, space, trials), key=lambda trial: trial.latency_measured)
