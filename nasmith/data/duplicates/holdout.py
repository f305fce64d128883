"""Assigns images to splits so that no held-out image duplicates one in an earlier split."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from nasmith.data.arrays import Indices
from nasmith.data.boxes import find_rarest_labels
from nasmith.data.duplicates.index import DuplicateIndex
from nasmith.data.source import TEST, TRAIN, VAL, Source, format_names, pluralize_count
from nasmith.data.splits import cut_splits
from nasmith.schemas.data import SPLITS

EXCLUDED = -1
_MIN_REMAINING_FRACTION = 0.25


class SplitAssignment(NamedTuple):
    splits: Indices
    """For each image of the source: TRAIN, VAL, TEST or EXCLUDED."""
    duplicate_counts: list[int]
    """For each split, the number of images that were excluded as duplicates."""
    repairs: list[str]
    notes: list[str]


def assign_splits(
    source: Source, given: Indices, index: DuplicateIndex, fractions: Mapping[int, float], seed: int
) -> SplitAssignment:
    """Exclude duplicates from the `given` splits, refill depleted classes, and cut missing splits.

    `fractions` maps VAL and TEST to their fraction of the training data. `seed` determines the cuts.
    """
    splits, repairs, notes = given.copy(), [], []
    originals, retained = np.full(len(given), -1), np.zeros(len(given), bool)
    excluded_from = np.full(len(given), EXCLUDED)

    def exclude_duplicates(from_splits: Collection[int]) -> None:
        matches, is_identical = index.find_originals(splits)
        for split in from_splits:
            members = splits == split
            duplicates = members & (matches >= 0)
            # If a whole class is similar, as with a fixed camera, exclusion would remove it from the split.
            similar = members & index.oversized & ~is_identical
            for label in np.unique(source.labels[similar]):
                in_class = similar & (source.labels == label)
                if (matches[in_class] < 0).mean() < _MIN_REMAINING_FRACTION:
                    retained[in_class & duplicates] = True
            duplicates &= ~retained
            originals[duplicates], excluded_from[duplicates] = matches[duplicates], split
            splits[duplicates] = EXCLUDED

    def cut_from_training(images: Indices, new_splits: Collection[int]) -> None:
        selected = {split: fractions[split] for split in new_splits}
        labels, groups = strata[images], index.groups[images]
        splits[images] = cut_splits(labels, splits[images], groups, selected, seed, allow_overshoot=True)

    strata = source.labels
    if source.class_boxes:
        # The frames of a video may show different classes, but a group must be in one stratum.
        strata = find_rarest_labels(strata, index.groups, len(strata), strata.max() + 1)[index.groups]
    if given_splits := [split for split in (TEST, VAL) if split in given]:
        exclude_duplicates(given_splits)
    for split in given_splits:
        given_counts, train_counts = np.bincount(strata, given == split), np.bincount(strata, given == TRAIN)
        min_counts = np.minimum(given_counts / 2, fractions[split] * train_counts)
        depleted = np.bincount(strata, splits == split) < min_counts
        cut_from_training(np.flatnonzero((splits == TRAIN) & depleted[strata]), [split])
    cut_from_training(np.flatnonzero(splits == TRAIN), [split for split in fractions if split not in given])
    if (splits[given == TRAIN] != TRAIN).any():
        # Adjacent segments of an oversized component still have duplicates in each other.
        exclude_duplicates(fractions)
        group_sizes = np.bincount(index.groups[given == TRAIN])
        if grouped_count := int(group_sizes[group_sizes > 1].sum()):
            subject = pluralize_count(grouped_count)
            notes.append(f"Kept {subject} on the same side of the cuts as their duplicates.")

    duplicate_counts = [int((excluded_from == split).sum()) for split in range(len(SPLITS))]
    for split, earlier in ((VAL, "training"), (TEST, "training or validation")):
        excluded = np.flatnonzero(excluded_from == split).tolist()
        if pairs := [f"{source.get_name(i)} = {source.get_name(originals[i])}" for i in excluded]:
            reason = f"for duplicating {earlier} images: {format_names(pairs)}"
            repairs.append(f"Left {pluralize_count(len(pairs))} out of the {SPLITS[split]} split {reason}.")
        if split in given and (added_count := int(((given == TRAIN) & (splits == split)).sum())):
            repairs.append(
                f"Cut {pluralize_count(added_count)} from the training data into the {SPLITS[split]} split, "
                "for the classes that had too few left without their duplicates."
            )
    if names := [source.get_name(i) for i in np.flatnonzero(retained).tolist()]:
        repairs.append(
            f"Kept {pluralize_count(len(names), 'held-out image')} similar to training images, because "
            "nearly all images of their class are alike. The scores hold only for this scene: "
            f"{format_names(names)}."
        )
    return SplitAssignment(splits, duplicate_counts, repairs, notes)
