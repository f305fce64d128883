"""How long an agent's ask and tell take, after many results.

    python -m benchmarks.ask_latency --results 1000 12000
    python -m benchmarks.ask_latency --space choices --results 0 300 --asks 20

The reward is synthetic. On `nsc` it favors deep blocks, whose features are the slowest. `choices` is the
largest such space: 256 decisions with 1,024 options each.
"""

import argparse
import resource
import time
from random import Random

import numpy as np

from nasmith.agents import Candidate, Result
from nasmith.search.loop import Search
from nasmith.space import make_space
from nasmith.testing import resolve_agent

SPACE_SETTINGS = {
    "nsc": {},
    "choices": {"decisions": {f"d{index}": list(range(1024)) for index in range(256)}},
}


def measure_ask_latency(
    space_name: str, agent: str, result_count: int, ask_count: int, max_pending: int, seed: int
) -> dict[str, float]:
    """Return the milliseconds of an ask plus a tell. The first follows a restore, and has empty caches."""
    space, rng = make_space(space_name, SPACE_SETTINGS[space_name]), Random(seed)

    def create_result(candidate: Candidate) -> Result:
        nodes = graph.nodes if (graph := space.graph(candidate.encoding)) else ()
        return Result(candidate, sum(1 + (node.op == "conv") for node in nodes) + rng.gauss(0, 1))

    random_search = Search(space, "random", seed=seed)
    history: list[Result] = []
    while len(history) < result_count and (candidate := random_search.ask()):
        history.append(create_result(candidate))
        random_search.tell(history[-1])
    search = Search(space, resolve_agent(agent), seed=seed)
    search.restore(history, [])
    queue, durations = [], []
    for _ in range(ask_count + 1):
        start = np.array([time.perf_counter(), time.process_time()])
        if candidate := search.ask(0.5):
            queue.append(create_result(candidate))
        if len(queue) >= max_pending:
            search.tell(queue.pop(0))
        durations.append((np.array([time.perf_counter(), time.process_time()]) - start) * 1000)
    row = {"results": result_count, "first": durations[0][0], "cpu first": durations[0][1]}
    for clock, values in zip(("wall", "cpu"), np.array(durations[1:]).T, strict=True):
        row |= {
            f"{clock} {name}": np.percentile(values, q)
            for name, q in (("median", 50), ("p95", 95), ("max", 100))
        }
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--agent", default="surrogate", help="an installed name, or module:Class")
    parser.add_argument("--space", choices=list(SPACE_SETTINGS), default="nsc")
    parser.add_argument("--results", type=int, nargs="+", default=[1000, 12_000])
    parser.add_argument("--asks", type=int, default=200)
    parser.add_argument("--pending", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for result_count in arguments.results:
        row = measure_ask_latency(
            arguments.space, arguments.agent, result_count, arguments.asks, arguments.pending, arguments.seed
        )
        print(", ".join(f"{name} {value:.0f}" for name, value in row.items()), "(ms)")
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
