"""Seeded, stratified creation and ordering of splits."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from nasmith.data.arrays import Indices
from nasmith.data.source import TEST, TRAIN, VAL

_Groups = list[list[int]]


def cut_splits(
    labels: Indices,
    splits: Indices,
    groups: Indices,
    fractions: Mapping[int, float],
    seed: int,
    allow_overshoot: bool = False,
) -> Indices:
    """Return `splits`, with a fraction of each class's training images moved to each split in `fractions`.

    Images with the same value in `groups` are duplicates, and move together. Each class has at least one
    image in each split if possible; training has priority, then validation. With `allow_overshoot`, a split
    that would get under half of its fraction takes one more group, even though that exceeds the fraction.
    """
    is_train = splits == TRAIN
    # A group stays in training if it has conflicting labels, or a member in a given held-out split.
    group_labels = np.zeros(groups.max(initial=0) + 1, np.int64)
    group_labels[groups] = labels
    is_pinned = np.isin(groups, groups[~is_train | (group_labels[groups] != labels)])
    class_sizes, pinned_labels = np.bincount(labels[is_train]), set(labels[is_train & is_pinned].tolist())

    groups_by_label = defaultdict[int, dict[int, list[int]]](dict)
    for index in np.flatnonzero(is_train & ~is_pinned).tolist():
        groups_by_label[int(labels[index])].setdefault(int(groups[index]), []).append(index)

    result = splits.copy()
    for label, class_groups in groups_by_label.items():
        remaining = list(class_groups.values())
        remaining = [remaining[i] for i in np.random.default_rng([seed, label]).permutation(len(remaining))]
        # The test split is cut first, so that it does not depend on the size of the validation split.
        for split in sorted(fractions, reverse=True):
            target_size = max(round(fractions[split] * class_sizes[label]), 1)
            max_count = len(remaining) - (label not in pinned_labels) - (split == TEST and VAL in fractions)
            selected, remaining = _select_groups(remaining, target_size, max_count, allow_overshoot)
            result[[index for group in selected for index in group]] = split
    return result


def _select_groups(
    groups: _Groups, target_size: int, max_count: int, overshoot: bool
) -> tuple[_Groups, _Groups]:
    """Return at most `max_count` of `groups` with about `target_size` images in total, and the rest."""
    selected: _Groups = []
    remaining, missing_count = [], target_size
    for group in groups:
        if len(group) <= missing_count and len(selected) < max_count:
            selected.append(group)
            missing_count -= len(group)
        else:
            remaining.append(group)
    if len(selected) < max_count and (not selected or (overshoot and 2 * missing_count > target_size)):
        selected.append(remaining.pop(remaining.index(min(remaining, key=len))))
    return selected, remaining


def compute_stratified_order(labels: Indices, seed: int) -> Indices:
    """Return a permutation of `labels` that starts with one image per class, then keeps the class ratios."""
    rng, class_sizes = np.random.default_rng(seed), np.bincount(labels)
    by_class = np.lexsort((rng.random(len(labels)), labels))
    ranks = np.arange(len(labels)) - (np.cumsum(class_sizes) - class_sizes)[labels[by_class]]
    # Sainte-Laguë apportionment: the divisor method that favors neither large nor small classes.
    priorities = np.where(ranks == 0, 0, (ranks + 0.5) / class_sizes[labels[by_class]])
    return by_class[np.lexsort((rng.random(len(labels)), priorities))]
