"""Converts rewards to ranks, which makes an agent invariant to their scale, offset and outliers."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable

from nasmith.agents import Result


class RewardRanks:
    """Sorted rewards. Warm start rewards are ranked separately, because their scale may differ."""

    def __init__(self, results: Iterable[Result] = ()) -> None:
        self._sorted_rewards: dict[bool, list[float]] = {False: [], True: []}
        for result in results:
            self.add(result)

    def add(self, result: Result) -> None:
        if result.reward is not None:
            insort(self._sorted_rewards[result.borrowed], result.reward)

    def get_quantile(self, result: Result) -> float:
        """Return the mid-rank quantile of `result` from 0 to 1, or 0 if it failed.

        At least one reward with the same `borrowed` flag must have been added.
        """
        if result.reward is None:
            return 0.0
        rewards = self._sorted_rewards[result.borrowed]
        return (bisect_left(rewards, result.reward) + bisect_right(rewards, result.reward)) / 2 / len(rewards)
