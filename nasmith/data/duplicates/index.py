"""Decides which similar images are duplicates, and groups them."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from nasmith.data.arrays import Booleans, Indices
from nasmith.data.duplicates.neighbors import NEIGHBOR_COUNT, Edges, PairFilter, find_neighbors
from nasmith.data.duplicates.overlap import create_annotation_matcher
from nasmith.data.duplicates.signatures import Signatures
from nasmith.data.source import TEST, TRAIN, VAL, Source

_MIN_CONFLICTS = 3
"""With this many similar images in other classes, similarity does not determine an image's class."""
_ISOLATION_RATIO = 3
"""A duplicate of such an image must be this many times nearer than its other neighbors."""
_MIN_OVERSIZED_COUNT = 20
_MAX_CLASS_FRACTION = 0.8
_SEGMENT_COUNT = 10
_MERGE_ROUNDS = 2
_BATCH_SIZE = 2**14


class DuplicateIndex:
    """The duplicates among the images of `source`.

    `identical` maps each image to the first one with the same pixels, or to -1 if it is broken.
    """

    groups: Indices
    """For each image, a representative of the images that must be in the same split."""
    oversized: Booleans
    """Marks the images of connected components that were segmented, because they held most of a class."""

    def __init__(
        self, source: Source, identical: Indices, signatures: Signatures, check_cancelled: Callable[[], None]
    ) -> None:
        self._check_cancelled, self._match_annotations = check_cancelled, create_annotation_matcher(source)
        self._search = partial(find_neighbors, signatures, check_cancelled=check_cancelled)
        image_count, labels = len(identical), source.labels
        self._identical = np.where(identical < 0, np.arange(image_count), identical)
        distinct = np.flatnonzero(identical == np.arange(image_count))
        edges = self._search(distinct, accept=np.not_equal)
        self._candidates = np.union1d(edges.sources, edges.targets)
        saturated = np.bincount(edges.sources, minlength=image_count) == NEIGHBOR_COUNT

        self._max_distances = np.ones(image_count)
        if not source.class_boxes:
            conflicts = self._search(self._candidates, accept=_create_mismatch_filter(labels)).sources
            ambiguous = np.bincount(conflicts, minlength=image_count) >= _MIN_CONFLICTS
            last_edges = np.searchsorted(edges.sources, np.flatnonzero(saturated), side="right") - 1
            self._max_distances[saturated] = edges.distances[last_edges]
            self._max_distances = np.where(ambiguous, self._max_distances / _ISOLATION_RATIO, 1)
            saturated &= ~ambiguous

        components = self._merge_groups(np.arange(image_count), edges)
        # A burst of more than NEIGHBOR_COUNT frames fills their neighbor lists, hiding the next burst.
        for _ in range(_MERGE_ROUNDS):
            bridges = self._search(np.flatnonzero(saturated), accept=_create_mismatch_filter(components))
            components = self._merge_groups(components, bridges)
            if not len(bridges.sources):
                break

        sizes = np.bincount(components)[components]
        oversized = _find_oversized(components, labels, distinct)
        if oversized.any():
            initial = np.where(oversized, np.arange(image_count), components)
            components = self._merge_groups(initial, edges, oversized * sizes // _SEGMENT_COUNT)
        self.groups, self.oversized = components[self._identical], oversized[self._identical]

    def find_originals(self, splits: Indices) -> tuple[Indices, Booleans]:
        """Return each image's duplicate in an earlier split, or -1, and whether the two are identical.

        Images whose value in `splits` is negative are ignored. Only direct pairs count, not chains.
        """
        earliest, latest = np.full(len(splits), TEST + 1), np.full(len(splits), TRAIN)
        representatives = np.arange(len(splits))
        for split in (TEST, VAL, TRAIN):
            members = np.flatnonzero(splits == split)
            earliest[self._identical[members]], representatives[self._identical[members]] = split, members
        np.maximum.at(latest, self._identical, splits)

        nearest = np.full(len(splits), -1)
        edges = self._search(self._candidates, accept=lambda a, b: (earliest[b] < latest[a]) & (a != b))
        for first, second in self._iterate_pairs(edges):
            is_earlier = nearest[first] < 0 or earliest[second] < earliest[nearest[first]]
            if is_earlier and self._match_annotations(first, second):
                nearest[first] = second
        is_identical = earliest[self._identical] < splits
        matches = np.where(is_identical, self._identical, nearest[self._identical])
        has_original = (matches >= 0) & (earliest[matches] < splits)
        return np.where(has_original, representatives[matches], -1), is_identical

    def _iterate_pairs(self, edges: Edges) -> Iterator[tuple[int, int]]:
        """Yield the pairs of `edges` that are within both images' maximum distance, nearest first."""
        order = np.argsort(edges.distances, kind="stable")
        for start in range(0, len(order), _BATCH_SIZE):
            self._check_cancelled()
            batch = order[start : start + _BATCH_SIZE]
            sources, targets, distances = edges.sources[batch], edges.targets[batch], edges.distances[batch]
            is_near = distances < np.minimum(self._max_distances[sources], self._max_distances[targets])
            yield from zip(sources[is_near].tolist(), targets[is_near].tolist(), strict=True)

    def _merge_groups(self, groups: Indices, edges: Edges, max_sizes: Indices | None = None) -> Indices:
        """Run union-find over `edges`, starting from `groups`. `max_sizes` limits each image's group."""
        parents, sizes = groups.tolist(), np.bincount(groups, minlength=len(groups)).tolist()

        def find_root(index: int) -> int:
            while (parent := parents[index]) != index:
                parents[index] = parents[parent]
                index = parents[parent]
            return index

        for first, second in self._iterate_pairs(edges):
            root, other_root = sorted((find_root(first), find_root(second)))
            fits = max_sizes is None or sizes[root] + sizes[other_root] <= max_sizes[first]
            if root != other_root and fits and self._match_annotations(first, second):
                parents[other_root] = root
                sizes[root] += sizes[other_root]
        return np.array([find_root(index) for index in range(len(parents))])


def _create_mismatch_filter(keys: Indices) -> PairFilter:
    """Return a filter that accepts the pairs of images with different `keys`."""
    return lambda first, second: keys[first] != keys[second]


def _find_oversized(components: Indices, labels: Indices, distinct: Indices) -> Booleans:
    """Mark the images of large `components` that hold most of a class, or are one of its only two."""
    pairs, sizes = np.unique(labels[distinct] * len(labels) + components[distinct], return_counts=True)
    pair_labels, roots = np.divmod(pairs, len(labels))
    dominant = sizes > _MAX_CLASS_FRACTION * np.bincount(labels[distinct])[pair_labels]
    too_few = np.bincount(pair_labels)[pair_labels] < 3
    return np.isin(components, roots[(sizes >= _MIN_OVERSIZED_COUNT) & (dominant | too_few)])
