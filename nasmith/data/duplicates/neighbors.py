"""Approximate nearest-neighbor search over signatures with random projection trees.

Only images in the same leaf are compared. Leaves have a fixed maximum size however alike the images are, so
the time is O(n log n) and the memory is O(n).
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nasmith.data.arrays import Booleans, Doubles, Indices
from nasmith.data.duplicates.signatures import Signatures

NEIGHBOR_COUNT = 8
LEAF_SIZE = 256
TREE_COUNT = 8

_BATCH_SIZE = 2**14
# A table entry packs the quantized squared distance above the neighbor's index, which breaks ties.
_INDEX_RANGE = _DISTANCE_RANGE = 2**30
_EMPTY = _INDEX_RANGE * _DISTANCE_RANGE

PairFilter = Callable[[Indices, Indices], Booleans]


class Edges(NamedTuple):
    """Pairs of similar images, sorted by source and then by distance."""

    sources: Indices
    targets: Indices
    distances: Doubles
    """Each distance as a fraction of the pair's radius, and therefore below 1."""


def find_neighbors(
    signatures: Signatures, indices: Indices, check_cancelled: Callable[[], None], accept: PairFilter
) -> Edges:
    """Return edges from each image in `indices` to its NEIGHBOR_COUNT nearest similar ones in `indices`.

    `accept(sources, targets)` broadcasts over image indices and selects the pairs to consider.
    """
    table = np.full((len(indices), NEIGHBOR_COUNT), _EMPTY)
    for leaf in _iterate_leaves(signatures.vectors, indices, check_cancelled):
        check_cancelled()
        members = indices[leaf]
        accepted = accept(members[:, None], members)
        if not len(rows := np.flatnonzero(accepted.any(1))):
            continue
        vectors, radii = signatures.vectors[members].astype(np.float64), signatures.radii[members]
        norms = np.einsum("ij,ij->i", vectors, vectors)
        squared = (-2 * vectors[rows]) @ vectors.T
        squared += norms
        squared += norms[rows, None]
        limits = np.outer(radii[rows], radii)
        similar = (squared < limits) & accepted[rows]
        matched = similar.any(1)
        ratios = squared[matched] * _DISTANCE_RANGE / limits[matched].clip(min=1)
        entries = ratios.clip(max=_DISTANCE_RANGE - 1).astype(np.int64) * _INDEX_RANGE + members
        entries[~similar[matched]] = _EMPTY
        updated = leaf[rows[matched]]
        merged = np.sort(np.hstack([table[updated], entries]))[:, : 2 * NEIGHBOR_COUNT]
        # Several trees can find the same pair.
        merged[:, 1:][merged[:, 1:] == merged[:, :-1]] = _EMPTY
        table[updated] = np.sort(merged)[:, :NEIGHBOR_COUNT]
    filled = table != _EMPTY
    quantized, targets = np.divmod(table[filled], _INDEX_RANGE)
    return Edges(np.repeat(indices, filled.sum(1)), targets, np.sqrt(quantized / _DISTANCE_RANGE))


def _iterate_leaves(
    vectors: NDArray[np.int16], indices: Indices, check_cancelled: Callable[[], None]
) -> Iterator[Indices]:
    """Yield every tree's leaves, as positions in `indices`. Each level splits at a projection's median."""
    if len(indices) <= LEAF_SIZE:
        yield np.arange(len(indices))
        return
    depth, rng = ((len(indices) - 1) // LEAF_SIZE).bit_length(), np.random.default_rng(0)
    projections = np.empty((depth, len(indices)), np.float32)
    for _ in range(TREE_COUNT):
        # Signed sums of samples follow the data's variance, so they separate fewer similar pairs.
        samples = vectors[rng.choice(indices, (2, 4, depth))].sum(1, dtype=np.float64)
        for start in range(0, len(indices), _BATCH_SIZE):
            batch = slice(start, start + _BATCH_SIZE)
            projections[:, batch] = (samples[0] - samples[1]) @ vectors[indices[batch]].astype(np.float64).T
        nodes = [np.arange(len(indices))]
        for projection in projections:
            check_cancelled()
            ordered = (node[np.argsort(projection[node], kind="stable")] for node in nodes)
            nodes = [child for node in ordered for child in np.array_split(node, 2)]
        yield from nodes
