"""Agents on `choices` spaces with many options. `benchmarks.ask_latency` times the largest one."""

import tracemalloc

import numpy as np

from nasmith.agents import Result
from nasmith.agents.features import embed_options
from nasmith.search.loop import Search
from nasmith.space import make_space


def test_surrogate_memory_is_small_per_option():
    decisions = {f"d{index}": list(range(1024)) for index in range(8)}
    search = Search(make_space("choices", {"decisions": decisions}), "surrogate")
    search.tell(Result(search.ask(), 1.0))
    tracemalloc.start()
    try:
        assert search.ask()
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1000 * 8 * 1024


def test_embedding_orders_numbers_by_value_and_excludes_other_options():
    first_harmonic = embed_options([3, "auto", 1, False, 2.5, 40])[:, 0]
    assert np.allclose(first_harmonic, [-0.5, 0, 1, 0, 0.5, -1])
