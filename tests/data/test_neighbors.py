import numpy as np

from nasmith.data.duplicates.neighbors import LEAF_SIZE, NEIGHBOR_COUNT, TREE_COUNT, find_neighbors
from nasmith.data.duplicates.signatures import compute_signatures


def test_find_neighbors_returns_exactly_the_noisy_copies():
    rng = np.random.default_rng(0)
    originals = rng.integers(0, 240, (1000, 16, 16, 3), np.uint8)
    copies = originals + rng.integers(0, 16, originals.shape, np.uint8)
    signatures = compute_signatures(np.concatenate([originals, copies]))
    edges = find_neighbors(signatures, np.arange(2000), lambda: None, np.not_equal)
    assert edges.sources.tolist() == list(range(2000))
    assert edges.targets.tolist() == [*range(1000, 2000), *range(1000)]


def test_find_neighbors_is_linear_for_identical_images():
    thumbnail = np.random.default_rng(0).integers(0, 256, (1, 16, 16, 3), np.uint8)
    signatures, pair_counts = compute_signatures(thumbnail.repeat(3000, axis=0)), []

    def count_pairs(sources, targets):
        pair_counts.append(sources.size * targets.size)
        return sources != targets

    edges = find_neighbors(signatures, np.arange(3000), lambda: None, count_pairs)
    assert sum(pair_counts) <= 3000 * LEAF_SIZE * TREE_COUNT
    unique_edges = set(zip(edges.sources, edges.targets, strict=True))
    assert len(unique_edges) == len(edges.sources) == 3000 * NEIGHBOR_COUNT
