"""Measures with cross-validated linear classifiers how much the labels depend on left-right direction.

Each descriptor is the sum of a symmetric part, which a flip leaves unchanged, and an antisymmetric part,
which a flip negates. A linear classifier that is trained with flips can use only the symmetric part.
"""

from typing import NamedTuple

import numpy as np

from nasmith.data.arrays import Doubles, Floats, Indices
from nasmith.data.mirroring.features import compute_descriptors
from nasmith.data.mirroring.samples import Samples

_FOLD_COUNT = 6
_NOISE_FRACTION = 0.2


class ProbeResult(NamedTuple):
    """Held-out accuracies, for which chance is 0.5. Every axis follows `labels`."""

    labels: Indices
    image_counts: Indices
    """For each class, the distinct images sampled. Objects in one image are not independent evidence."""
    antisymmetric_accuracies: Doubles
    """For each pair of classes, the best balanced accuracy of a classifier whose output a flip reverses."""
    symmetric_accuracies: Doubles
    """For each pair of classes, the best balanced accuracy of a classifier that is invariant to flips."""
    orientation_accuracies: Doubles
    """For each class, the accuracy of distinguishing its samples from their mirror images by local shape."""


def run_probe(samples: Samples) -> ProbeResult:
    """Fit and evaluate classifiers on `samples`. Samples from one image share a fold."""
    labels, targets, sample_counts = np.unique(samples.labels, return_inverse=True, return_counts=True)
    rng = np.random.default_rng(0)
    images = np.unique(samples.image_indices, return_inverse=True)[1]
    folds = rng.permutation(images.max() + 1)[images] % _FOLD_COUNT
    symmetric_scores, antisymmetric_scores = [], []
    orientation_scores = np.zeros(len(targets))
    for original, mirrored, is_translation_invariant in compute_descriptors(samples):
        symmetric, antisymmetric = (original + mirrored) / 2, (original - mirrored) / 2
        symmetric -= symmetric.mean(0)
        scale = np.sqrt(np.mean(symmetric**2 + antisymmetric**2)) + np.float32(1e-3)
        # The noise hides negligible but consistent asymmetries, such as those of rasterization and rounding.
        noise = _NOISE_FRACTION * rng.standard_normal(original.shape, np.float32)
        symmetric_scores.append(_cross_validate(symmetric / scale, targets, folds, fit_intercept=True))
        scores = _cross_validate(antisymmetric / scale + noise, targets, folds, fit_intercept=False)
        antisymmetric_scores.append(scores)
        if is_translation_invariant:
            orientation_scores += scores[np.arange(len(targets)), targets]
    return ProbeResult(
        labels,
        np.bincount(np.unique(np.stack([targets, images]), axis=1)[0]),
        _compute_pair_accuracies(antisymmetric_scores, targets),
        _compute_pair_accuracies(symmetric_scores, targets),
        np.bincount(targets, orientation_scores > 0) / sample_counts,
    )


def _cross_validate(features: Floats, targets: Indices, folds: Indices, *, fit_intercept: bool) -> Floats:
    """Return held-out scores of shape (samples, classes) from shrinkage linear discriminant analysis."""
    one_hot = np.eye(targets.max() + 1, dtype=np.float32)[targets]
    gram, sums, totals = features.T @ features, one_hot.T @ features, one_hot.sum(0)
    scores, dimensions = np.zeros_like(one_hot), features.shape[1]
    for fold in np.unique(folds):
        held_out = folds == fold
        held_out_features = features[held_out]
        counts = np.maximum(totals - one_hot[held_out].sum(0), 1)
        means = (sums - one_hot[held_out].T @ held_out_features) / counts[:, None]
        scatter = gram - held_out_features.T @ held_out_features - means.T * counts @ means
        covariance = scatter / counts.sum()
        shrinkage = np.trace(covariance) / dimensions * (0.1 + dimensions / counts.sum()) + 1e-3
        weights = np.linalg.solve(covariance + shrinkage * np.eye(dimensions, dtype=np.float32), means.T)
        scores[held_out] = held_out_features @ weights - fit_intercept * (means * weights.T).sum(1) / 2
    return scores


def _compute_pair_accuracies(descriptor_scores: list[Floats], targets: Indices) -> Doubles:
    """Return each class pair's best balanced accuracy over `descriptor_scores` and their sum."""
    weights = np.eye(targets.max() + 1)[targets] / np.bincount(targets)
    accuracies = []
    for scores in (*descriptor_scores, np.sum(descriptor_scores, axis=0)):
        margins = scores[np.arange(len(targets)), targets, None] - scores
        recalls = weights.T @ np.heaviside(margins, 0.5)
        accuracies.append((recalls + recalls.T) / 2)
    return np.asarray(np.max(accuracies, axis=0).clip(0.5, 1))
