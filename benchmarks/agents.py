"""Regret of agents and their peers on tables of trained networks.

    python -m benchmarks.agents --tables DATA/tables --agents surrogate my_package:MyAgent

Each run is saved, so an interrupted benchmark resumes.
"""

import argparse
import hashlib
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks import regret, tables
from benchmarks.methods import create_method, run_method
from nasmith.errors import NasmithError

PEERS = ("random", "evolution", "tpe", "gp", "largest")
GP_TRIALS = {"101": 100, "capped": 25}
"""Trial caps where the GP sampler is slowest. With a limit, its rejected suggestions enlarge its data."""
SCENARIOS = (*tables.TABLES, *tables.VARIANTS, *tables.CHOICES_SCENARIOS)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--tables", type=Path, required=True, help="the directory of nas_bench_*.csv.gz")
    add("--agents", nargs="*", default=["surrogate"], help="installed names, or module:Class")
    add("--settings", type=json.loads, default={}, help="JSON settings for those agents")
    add("--peers", nargs="*", default=PEERS, choices=PEERS)
    add("--scenarios", nargs="+", default=SCENARIOS, choices=SCENARIOS)
    add("--trials", type=int, default=200)
    add("--compare-at", type=int, default=100, help="the trial count at which methods are compared")
    add("--seeds", type=int, default=40)
    add("--first-seed", type=int, default=0)
    add("--gp-seeds", type=int, default=5, help="Optuna's GP sampler is slow")
    add("--runs", type=Path, default=Path("benchmarks/runs/agents"), help="where runs are saved")
    add("--redo", action="store_true", help="ignore the agents' saved runs, after changing their code")
    add("--plot", type=Path, help="a PNG to write")
    arguments = parser.parse_args(argv)
    if not 1 <= arguments.compare_at <= arguments.trials:
        parser.error("--compare-at must be between 1 and --trials")
    if min(arguments.seeds, arguments.gp_seeds) < 2:
        parser.error("intervals need at least 2 seeds")
    return arguments


def load_or_run(arguments: argparse.Namespace, scenario: str, method: str, is_peer: bool) -> regret.Curves:
    """Return the regrets of `method` on `scenario`, one row for each seed, reusing saved runs."""
    settings: dict[str, Any] = {} if is_peer else arguments.settings
    seed_count, trial_count = arguments.seeds, arguments.trials
    if is_peer:
        # Peers use the table's native space, in which equivalent networks use no trials.
        scenario = scenario.removesuffix("-choices")
    if method == "gp":
        seed_count = min(seed_count, arguments.gp_seeds)
        trial_count = min(trial_count, GP_TRIALS.get(scenario, trial_count))
    label = method.replace(":", ".")
    if settings:
        label += "-" + hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
    rows = []
    for seed in range(arguments.first_seed, arguments.first_seed + seed_count):
        path = arguments.runs / scenario / label / f"{trial_count}-trials-seed-{seed}.json"
        if not path.exists() or (arguments.redo and not is_peer):
            print(f"{scenario}, {method}, seed {seed}", file=sys.stderr)
            table = tables.load_scenario(arguments.tables, scenario)
            searcher = create_method(method, table, seed, settings)
            with threadpool_limits(1):
                regrets = run_method(table, searcher, seed, trial_count)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".part").write_text(json.dumps(regrets))
            path.with_suffix(".part").replace(path)
        rows.append(json.loads(path.read_text()))
    return np.array(rows)


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    peers = [peer for peer in arguments.peers if peer not in arguments.agents]
    try:
        results = {
            scenario: {
                name: load_or_run(arguments, scenario, name, name in peers)
                for name in arguments.agents + peers
            }
            for scenario in arguments.scenarios
        }
    except (NasmithError, FileNotFoundError) as error:
        sys.exit(f"error: {error}")
    print(regret.format_report(results, arguments.agents, arguments.compare_at))
    if arguments.plot:
        regret.plot_regret(results, arguments.plot)


if __name__ == "__main__":
    main()
