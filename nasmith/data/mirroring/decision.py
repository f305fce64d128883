"""Turns the results of the linear probes into a decision on horizontal flips."""

import numpy as np
from scipy.special import ndtri

from nasmith.data.arrays import Doubles, Indices
from nasmith.data.dataset import Dataset, Split
from nasmith.data.mirroring.probe import ProbeResult, run_probe
from nasmith.data.mirroring.samples import MIN_CLASS_SAMPLES, extract_samples, find_regions
from nasmith.schemas.data import DataSummary
from nasmith.schemas.job_spec import JobSpec

_SCREENING_SAMPLE_COUNT = 2000
_RETEST_SAMPLE_COUNT = 600
_RETEST_PAIR_COUNT = 3
# These thresholds favor turning flips off, which costs far less accuracy than flipping a directional class.
_ACCURACY_SIGNIFICANCE = 0.002
_GAIN_SIGNIFICANCE = 0.05
_MIN_ORIENTATION_ACCURACY = 0.9
_MIN_ORIENTATION_Z_SCORE = 3.5


def resolve_job_mirroring(spec: JobSpec, dataset: Dataset) -> DataSummary:
    """Return `resolve_mirroring(dataset)`, or the plain summary if `spec` sets `flip` in both recipes."""
    is_set = spec.proxy.augment.flip is not None and spec.final.augment.flip is not None
    return dataset.summary if is_set else resolve_mirroring(dataset)


def resolve_mirroring(dataset: Dataset) -> DataSummary:
    """Return `dataset.summary` with `flip` decided for all tasks, and the reason appended to its `notes`.

    Flips are on only if they are safe for every task. The result is deterministic, and depends on a
    bounded sample of the training split. `dataset` is not modified.
    """
    for summary in dataset.summary.tasks.values():
        flip, reason = _decide_task(dataset.splits["train"], summary)
        if not flip:
            break
    note = f"Horizontal flips are {'on' if flip else 'off'} by default: {reason}."

    def apply_decision(summary: DataSummary) -> DataSummary:
        others = [apply_decision(other) for other in summary.others]
        return summary.model_copy(update={"flip": flip, "notes": [*summary.notes, note], "others": others})

    return apply_decision(dataset.summary)


def _decide_task(train: Split, summary: DataSummary) -> tuple[bool, str]:
    """Return whether flips are safe for the task of `summary`, and the reason."""
    if not summary.flip:
        return False, "the dataset declares that a mirrored image has a different meaning"
    flip, reason = _measure_task(train, summary)
    if flip and (names := _find_left_right_names(summary.classes)):
        return False, f"the class names {names[0]!r} and {names[1]!r} differ only in left and right"
    return flip, reason


def _find_left_right_names(class_names: list[str]) -> tuple[str, str] | None:
    """Return two names such as `left_lung` and `right_lung`, whose difference the probe may miss."""
    originals = {name.lower(): name for name in class_names}
    for lowercase_name, name in originals.items():
        if "left" in lowercase_name and (other := originals.get(lowercase_name.replace("left", "right"))):
            return name, other
    return None


def _measure_task(train: Split, summary: DataSummary) -> tuple[bool, str]:
    """Return whether probes on `train` find flips safe for the task of `summary`, and the reason."""
    regions = find_regions(train, summary.task)
    if not (samples := extract_samples(train, regions, _SCREENING_SAMPLE_COUNT)):
        return False, f"no class has the {MIN_CLASS_SAMPLES} training samples needed to test them"
    result = run_probe(samples)
    class_count, comparison_counts = len(result.labels), _count_comparisons(result)
    scores = _score_pairs(result, comparison_counts)
    reason = _describe_directional_pair(result, scores, summary) or _describe_oriented_classes(result)
    if not reason and class_count > 2 * _RETEST_PAIR_COUNT:
        # With many classes each has few samples, so the highest-scoring pairs are measured again with more.
        pairs = np.divmod(np.argsort(-scores, axis=None, kind="stable")[:_RETEST_PAIR_COUNT], class_count)
        indices = np.unique(pairs)
        retest_samples = extract_samples(train, regions, _RETEST_SAMPLE_COUNT, result.labels[indices])
        assert retest_samples
        retest = run_probe(retest_samples)
        scores = _score_pairs(retest, comparison_counts[np.ix_(indices, indices)])
        reason = _describe_directional_pair(retest, scores, summary)
    if reason:
        return False, reason
    return True, (
        f"in {len(samples.labels):,} training samples of {class_count} of the {len(summary.classes)} "
        "classes, no class mirrors another, and a linear probe recognizes a mirrored sample with a median "
        f"accuracy of {np.median(result.orientation_accuracies):.0%} (chance is 50%)"
    )


def _count_comparisons(result: ProbeResult) -> Indices:
    """Return, for each class pair, the number of pairs whose symmetric accuracy is at most as high.

    Classes that mirror each other are among the most similar without direction. Correcting each pair only
    for this many comparisons keeps the tests sensitive on datasets with many classes.
    """
    accuracies = result.symmetric_accuracies
    ordered = np.sort(accuracies[np.triu_indices(len(accuracies), 1)])
    return np.maximum(1, np.searchsorted(ordered, accuracies, side="right"))


def _score_pairs(result: ProbeResult, comparison_counts: Indices) -> Doubles:
    """Return a matrix whose upper triangle is at least 1 for the class pairs that flips would confuse.

    For such a pair, the antisymmetric classifier is significantly better than both chance and the
    symmetric classifier. Both z-tests have a Bonferroni correction for `comparison_counts`.
    """
    antisymmetric, symmetric = result.antisymmetric_accuracies, result.symmetric_accuracies
    effective_counts = 4 / np.add.outer(1 / result.image_counts, 1 / result.image_counts)
    accuracy_z_scores = (2 * antisymmetric - 1) * np.sqrt(effective_counts)
    variances = antisymmetric * (1 - antisymmetric) + symmetric * (1 - symmetric) + 1 / effective_counts
    gain_z_scores = (antisymmetric - symmetric) * np.sqrt(effective_counts / variances)
    scores = np.minimum(
        accuracy_z_scores / -ndtri(_ACCURACY_SIGNIFICANCE / comparison_counts),
        gain_z_scores / -ndtri(_GAIN_SIGNIFICANCE / comparison_counts),
    )
    return np.where(np.tri(len(scores), dtype=bool), -np.inf, scores)


def _describe_directional_pair(result: ProbeResult, scores: Doubles, summary: DataSummary) -> str | None:
    """Describe two classes that differ mainly in left-right direction, if there are any."""
    pair = np.unravel_index(scores.argmax(), scores.shape)
    if scores[pair] < 1:
        return None
    first, second = (summary.classes[result.labels[index]] for index in pair)
    return (
        f"a linear probe separates the classes {first!r} and {second!r} with "
        f"{result.antisymmetric_accuracies[pair]:.0%} accuracy by left-right direction, and with only "
        f"{result.symmetric_accuracies[pair]:.0%} without it"
    )


def _describe_oriented_classes(result: ProbeResult) -> str | None:
    """Describe the classes whose mirror images never occur, as in text, if they are at least half of all."""
    oriented = result.orientation_accuracies >= _MIN_ORIENTATION_ACCURACY
    if oriented.mean() < 0.5:
        return None
    counts = result.image_counts[oriented]
    accuracy = np.average(result.orientation_accuracies[oriented], weights=counts)
    if (2 * accuracy - 1) * np.sqrt(counts.sum()) < _MIN_ORIENTATION_Z_SCORE:
        return None
    return (
        f"{len(counts)} of {len(oriented)} classes have a fixed direction, as text and digits do, and a "
        f"linear probe recognizes their mirror images with {accuracy:.0%} accuracy"
    )
