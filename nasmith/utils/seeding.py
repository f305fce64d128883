"""Reproducible random number generators."""

from random import Random


def create_rng(seed: int, *labels: object) -> Random:
    """Return a generator that depends only on `seed` and `labels`, so its state never has to be stored."""
    return Random(repr((seed, *labels)))
