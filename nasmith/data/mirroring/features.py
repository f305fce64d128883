"""Computes image descriptors of samples and of their mirror images, without a trained network.

Edge maps have shape (samples, orientations, rows, columns). They ignore color and contrast polarity.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from nasmith.data.arrays import Floats, Pixels
from nasmith.data.mirroring.samples import Samples

_ORIENTATION_COUNT = 6
_GRID_SIZE = 5
_PATCH_SIZE = 4
_PYRAMID_FACTOR = 1.4
_TEMPLATE_COUNT = 128
_TEMPLATE_PATCH_COUNT = 12_000
_BATCH_SIZE = 8
_EPSILON = 1e-3


class Descriptor(NamedTuple):
    """Features of shape (samples, dimensions)."""

    original: Floats
    mirrored: Floats
    is_translation_invariant: bool = False


def compute_descriptors(samples: Samples) -> list[Descriptor]:
    """Return descriptors of the local shapes, the layout and the position of `samples`."""
    edges = _map_batches(_compute_edges, samples.crops)
    original, mirrored = (_map_batches(_correlate_edges, maps) for maps in (edges, _mirror_edges(edges)))
    descriptors = [
        Descriptor(original, mirrored, is_translation_invariant=True),
        *_describe_by_templates(edges),
        *_describe_layout(samples.crops, edges),
    ]
    if samples.contexts is not None:
        descriptors += _describe_layout(samples.contexts, _compute_edges(samples.contexts))
    if samples.positions is not None:
        descriptors.append(Descriptor(samples.positions, -samples.positions))
    return descriptors


def _map_batches(function: Callable[[NDArray[Any]], Floats], values: NDArray[Any]) -> Floats:
    starts = range(0, len(values), _BATCH_SIZE)
    return np.concatenate([function(values[start : start + _BATCH_SIZE]) for start in starts])


def _flatten_maps(maps: Floats) -> Floats:
    return maps.reshape(len(maps), -1)


def _resize_maps(maps: Floats, size: int) -> Floats:
    """Downsample the last two axes of the square `maps` to `size` with a triangle filter."""
    centers = (np.arange(maps.shape[-1]) + 0.5) * size / maps.shape[-1]
    weights = np.maximum(1 - np.abs(np.arange(size)[:, None] + 0.5 - centers), 0).astype(np.float32)
    weights /= weights.sum(1, keepdims=True)
    return np.asarray(weights @ maps @ weights.T)


def _convert_to_maps(images: Pixels) -> Floats:
    return np.ascontiguousarray(images.transpose(0, 3, 1, 2), np.float32)


def _compute_edges(images: Pixels) -> Floats:
    """Return edge maps at half the resolution of `images`, from the structure tensor of their channels."""
    dy, dx = np.gradient(_convert_to_maps(images), axis=(2, 3))
    cosine, sine = (dx * dx - dy * dy).sum(1, keepdims=True), 2 * (dx * dy).sum(1, keepdims=True)
    energy = np.sqrt(cosine**2 + sine**2) + _EPSILON
    angles = np.linspace(0, 2 * np.pi, _ORIENTATION_COUNT, endpoint=False, dtype=np.float32)[:, None, None]
    alignment = np.maximum(cosine / energy * np.cos(angles) + sine / energy * np.sin(angles), 0)
    edges = _resize_maps(alignment**2 * np.sqrt(energy), images.shape[1] // 2)
    return np.asarray(edges / (np.sqrt((edges**2).mean((1, 2, 3), keepdims=True)) + _EPSILON))


def _mirror_edges(edges: Floats) -> Floats:
    return edges[:, -np.arange(_ORIENTATION_COUNT), :, ::-1]


def _suppress_texture(edges: Floats) -> Floats:
    """Subtract the mean over orientations, which removes isotropic texture and keeps contours."""
    return np.asarray(np.maximum(edges - edges.mean(1, keepdims=True), 0))


def _describe_layout(images: Pixels, edges: Floats) -> Iterator[Descriptor]:
    """Yield the strongest `edges`, and then the mean color of `images`, in each cell of a coarse grid."""
    edge_grid = _resize_maps(np.square(edges**2), _GRID_SIZE) ** 0.25
    yield Descriptor(_flatten_maps(edge_grid), _flatten_maps(_mirror_edges(edge_grid)))
    color_grid = _map_batches(lambda batch: _resize_maps(_convert_to_maps(batch), _GRID_SIZE), images)
    color_grid /= 255
    yield Descriptor(_flatten_maps(color_grid), _flatten_maps(color_grid[..., ::-1]))


def _correlate_edges(edges: Floats) -> Floats:
    """Return the co-occurrence of each pair of orientations at four offsets and three scales."""
    contours, features = _suppress_texture(edges), []
    for size in (edges.shape[-1] // factor for factor in (1, 2, 4)):
        maps = _suppress_texture(_resize_maps(contours, size)) ** 2
        shape, products = (len(maps), _ORIENTATION_COUNT, -1), []
        for dy, dx in ((0, 2), (2, 0), (2, 2), (2, -2)):
            first = maps[:, :, : size - dy, max(0, -dx) : size - max(0, dx)].reshape(shape)
            second = maps[:, :, dy:, max(0, dx) : size - max(0, -dx)].reshape(shape)
            products.append(_flatten_maps(first @ second.transpose(0, 2, 1)))
        counts = np.concatenate(products, 1)
        features.append(np.sqrt(counts / (counts.mean(1, keepdims=True) + _EPSILON**2)))
    return np.concatenate(features, 1)


def _extract_patches(edges: Floats) -> Floats:
    """Return normalized patches at every position and scale, of shape (samples, 2, patches, dimensions).

    The second axis is the left and the right half of the image. Both include a central column.
    """
    contours, size, levels = _suppress_texture(edges), edges.shape[-1], []
    while (size := round(size / _PYRAMID_FACTOR)) >= _PATCH_SIZE:
        maps = np.zeros((len(edges), size + 2, size + 2, _ORIENTATION_COUNT), np.float32)
        maps[:, 1:-1, 1:-1] = _resize_maps(contours, size).transpose(0, 2, 3, 1)
        windows = np.moveaxis(sliding_window_view(maps, (_PATCH_SIZE, _PATCH_SIZE), (1, 2)), 3, -1)
        column_count = (windows.shape[2] + 1) // 2
        halves = np.stack([windows[:, :, :column_count], windows[:, :, -column_count:]], 1)
        levels.append(halves.reshape(len(edges), 2, -1, _PATCH_SIZE**2 * _ORIENTATION_COUNT))
    patches = np.concatenate(levels, 2)
    patches -= np.einsum("...i->...", patches)[..., None] / patches.shape[-1]
    norms = np.sqrt(np.einsum("...i,...i->...", patches, patches))[..., None]
    # Adding a fraction of the image's largest norm keeps faint patches from matching as well as strong ones.
    patches /= norms + 0.3 * norms.max((1, 2), keepdims=True) + _EPSILON
    return patches


def _learn_templates(edges: Floats) -> Floats:
    """Cluster random patches of `edges` by spherical k-means, and return the unit-length centroids."""
    rng = np.random.default_rng(0)
    subset = edges[rng.permutation(len(edges))[:96]]

    def sample_patches(batch: Floats) -> Floats:
        patches = np.concatenate(_extract_patches(batch), 1)
        patches = patches.reshape(-1, patches.shape[-1])
        return patches[rng.integers(len(patches), size=_TEMPLATE_PATCH_COUNT * len(batch) // len(subset))]

    patches = _map_batches(sample_patches, subset)
    assignments = rng.integers(_TEMPLATE_COUNT, size=len(patches))
    for _ in range(6):
        templates = np.eye(_TEMPLATE_COUNT, dtype=np.float32)[assignments].T @ patches
        templates /= np.linalg.norm(templates, axis=1, keepdims=True) + _EPSILON
        assignments = (patches @ templates.T).argmax(1)
    return np.asarray(templates)


def _describe_by_templates(edges: Floats) -> Iterator[Descriptor]:
    """Yield each template's best match anywhere in the image, and then in each half of it."""
    templates = _learn_templates(edges)
    maps = np.moveaxis(templates.reshape(-1, _PATCH_SIZE, _PATCH_SIZE, _ORIENTATION_COUNT), -1, 1)
    # Matching mirrored templates gives the mirror image's result without extracting its patches.
    weights = np.concatenate([templates, _flatten_maps(np.moveaxis(_mirror_edges(maps), 1, -1))]).T
    matches = _map_batches(lambda batch: (_extract_patches(batch) @ weights).max(2), edges)
    original, mirrored = np.split(matches, 2, axis=2)
    yield Descriptor(original.max(1), mirrored.max(1), is_translation_invariant=True)
    yield Descriptor(_flatten_maps(original), _flatten_maps(mirrored[:, ::-1]))
