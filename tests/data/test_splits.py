import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from nasmith.data.source import TEST, TRAIN, VAL
from nasmith.data.splits import compute_stratified_order, cut_splits

deterministic = settings(max_examples=100, deadline=None, derandomize=True, database=None)
CLASS_SIZES = st.lists(st.integers(1, 120), min_size=1, max_size=6)
SEEDS = st.integers(0, 2**32 - 1)
FRACTIONS = st.floats(0.01, 0.4)


def cut_distinct_images(labels, val_fraction, test_fraction, seed):
    return cut_splits(
        labels, np.zeros_like(labels), np.arange(len(labels)), {VAL: val_fraction, TEST: test_fraction}, seed
    )


@deterministic
@given(CLASS_SIZES, FRACTIONS, FRACTIONS, SEEDS)
def test_cut_splits_is_stratified(counts, val_fraction, test_fraction, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    splits = cut_distinct_images(labels, val_fraction, test_fraction, seed)
    for label, count in enumerate(counts):
        split_sizes = np.bincount(splits[labels == label], minlength=3)
        assert (split_sizes > 0).tolist() == [True, count > 1, count > 2]
        assert (
            abs(split_sizes[VAL] - val_fraction * count) <= 1
            and abs(split_sizes[TEST] - test_fraction * count) <= 1
        )


def test_cut_test_split_depends_on_seed_but_not_val_fraction():
    labels = np.arange(200) % 2
    first = cut_distinct_images(labels, 0.1, 0.1, 0) == TEST
    assert (first == (cut_distinct_images(labels, 0.3, 0.1, 0) == TEST)).all()
    assert (first != (cut_distinct_images(labels, 0.1, 0.1, 1) == TEST)).any()


@deterministic
@given(
    st.lists(st.tuples(st.integers(0, 2), st.sampled_from([TRAIN] * 4 + [TEST]), st.integers(0, 30))), SEEDS
)
def test_cut_splits_keeps_groups_together_and_given_splits_unchanged(rows, seed):
    labels, given, groups = np.array([(0, TRAIN, 0), *rows]).T
    splits = cut_splits(labels, given, groups, {VAL: 0.3}, seed)
    assert ((splits == TEST) == (given == TEST)).all()
    assert not set(groups[splits == VAL]) & set(groups[splits != VAL])
    assert set(labels[splits == TRAIN]) == set(labels[given == TRAIN])


@deterministic
@given(CLASS_SIZES, SEEDS)
def test_stratified_order_prefixes_cover_classes_in_proportion(counts, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    order = compute_stratified_order(labels, seed)
    assert sorted(order) == list(range(len(labels)))
    assert len(set(labels[order[: len(counts)]])) == len(counts)
    actual_counts = np.cumsum(np.eye(len(counts))[labels[order]], axis=0)
    expected_counts = np.outer(np.arange(1, len(labels) + 1), counts) / len(labels)
    # Deviations beyond rounding come only from moving each class's first image to the front.
    assert (actual_counts - expected_counts).max() <= 2 and (expected_counts - actual_counts).max() <= len(
        counts
    )


def test_stratified_order_depends_only_on_seed():
    labels = np.arange(100) % 2
    assert (compute_stratified_order(labels, 0) == compute_stratified_order(labels, 0)).all()
    assert set(compute_stratified_order(labels, 0)[:20]) != set(compute_stratified_order(labels, 1)[:20])
