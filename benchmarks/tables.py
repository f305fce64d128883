"""Tables of trained networks, and the search problems made from them."""

import csv
import gzip
import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from random import Random
from typing import Any

from benchmarks.table_spaces import Bench101Space, MacroSpace
from nasmith.agents.moves import collect_decisions, enumerate_encodings
from nasmith.schemas.cost import Limits
from nasmith.space import Choice, Decision, Encoding, Space, make_space

TABLES = ("201-cifar10", "201-cifar100", "201-in16", "macro", "101")
VARIANTS = ("noisy", "pending", "capped")
"""Harder variants of NAS-Bench-201's CIFAR-100."""
CHOICES_SCENARIOS = tuple(f"{name}-choices" for name in TABLES)


@dataclass(frozen=True)
class Scenario:
    space: Space[Any]
    get_accuracy: Callable[[Encoding], float]
    """Returns the mean accuracy over training runs, in percent. Regret is always measured on it."""
    encodings: Sequence[Encoding]
    """All encodings, or at least the best one and the largest few thousand."""
    get_run_accuracies: Callable[[Encoding], Sequence[float]] | None = None
    """If set, a reward is the accuracy of one of these training runs."""
    max_pending: int = 1
    limits: Limits = field(default_factory=Limits)

    def get_reward(self, encoding: Encoding, seed: int) -> float:
        if self.get_run_accuracies is None:
            return self.get_accuracy(encoding)
        return Random(f"{seed} {sorted(encoding.items())}").choice(self.get_run_accuracies(encoding))

    def is_within_limits(self, encoding: Encoding) -> bool:
        return (
            not self.limits.get_active_limits()
            or self.limits.get_max_limit_ratio(self.space.cost(encoding)) <= 1
        )

    @cached_property
    def optimum(self) -> float:
        return self.get_accuracy(
            next(filter(self.is_within_limits, sorted(self.encodings, key=self.get_accuracy, reverse=True)))
        )

    @cached_property
    def largest_encodings(self) -> list[tuple[int, Encoding]]:
        """The largest encodings within the limits, by multiply-adds if those are known."""
        costs = ((self.space.cost(encoding), encoding) for encoding in self.encodings)
        sizes = [
            (cost.macs or cost.params or 0, e)
            for cost, e in costs
            if self.limits.get_max_limit_ratio(cost) <= 1
        ]
        return heapq.nlargest(3000, sizes, key=lambda pair: pair[0])

    @cached_property
    def decisions(self) -> dict[str, list[Choice]]:
        """Every option of every decision, for methods that need a fixed list of them."""
        return collect_decisions(self.space, 500)

    def decode(self, choices: Mapping[str, Choice]) -> Encoding:
        """Return the encoding for `choices`. An illegal choice is replaced by the first legal option."""

        def choose(decision: Decision) -> Choice:
            choice = choices[decision.name]
            return choice if choice in decision.options else decision.options[0]

        return self.space.sample(choose)


def _read_rows(path: Path) -> Iterator[dict[str, str]]:
    with gzip.open(path, "rt", newline="") as file:
        yield from csv.DictReader(file)


@cache
def load_scenario(directory: Path, name: str) -> Scenario:
    if name in CHOICES_SCENARIOS:
        table = load_scenario(directory, name.removesuffix("-choices"))
        best = max(table.encodings, key=table.get_accuracy)
        return Scenario(
            make_space("choices", {"decisions": table.decisions}),
            lambda choices: table.get_accuracy(table.decode(choices)),
            [{name: options[0] for name, options in table.decisions.items()} | best],
        )
    if name == "macro":
        macro = MacroSpace(_read_rows(directory / "nas_bench_macro.csv.gz"))
        return Scenario(
            macro, lambda encoding: macro.get_row(encoding).accuracy, list(enumerate_encodings(macro))
        )
    if name == "101":
        cells = Bench101Space(_read_rows(directory / "nas_bench_101.csv.gz"))
        largest = heapq.nlargest(3000, cells.rows, key=lambda row: cells.rows[row].cost.params or 0)
        best = max(cells.rows, key=lambda row: cells.rows[row].accuracy)
        encodings = [cells.encode_row(*row) for row in [best, *largest]]
        return Scenario(cells, lambda encoding: cells.get_row(encoding).accuracy, encodings)
    if name in VARIANTS:
        table = _load_bench_201(directory, "cifar100", noisy=name == "noisy")
        limits = Limits(macs=50_000_000) if name == "capped" else Limits()
        return replace(table, max_pending=8 if name == "pending" else 1, limits=limits)
    return _load_bench_201(directory, name.removeprefix("201-"))


def _load_bench_201(directory: Path, dataset: str, noisy: bool = False) -> Scenario:
    edges, column = ("op_01", "op_02", "op_12", "op_03", "op_13", "op_23"), f"{dataset}_valid_acc"
    rows = {
        tuple(row[edge] for edge in edges): [
            float(value) for suffix in ("", "_run1", "_run2", "_run3") if (value := row[column + suffix])
        ]
        for row in _read_rows(directory / "nas_bench_201.csv.gz")
    }

    def get_accuracies(encoding: Encoding) -> list[float]:
        return rows[tuple(encoding[edge] for edge in edges)]

    encodings = [dict(zip(edges, ops, strict=True)) for ops in rows]
    get_run_accuracies = (lambda encoding: get_accuracies(encoding)[1:]) if noisy else None
    return Scenario(
        make_space("cell"), lambda encoding: get_accuracies(encoding)[0], encodings, get_run_accuracies
    )
