"""Perceptual signatures: short vectors whose distance is small for two versions of one image.

The arithmetic is exact (integers, held in floats for matrix products), so that every worker gets the same
signatures, and from them the same splits, whatever its CPU or BLAS.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nasmith.data.arrays import Doubles, Pixels

THUMBNAIL_SIZE = 16
MIN_RELATIVE_RADIUS, MAX_RELATIVE_RADIUS = 0.07, 0.65
"""Fractions of a vector's norm. The minimum tolerates re-encoding and resizing, and the maximum motion."""

_LUMA_FREQUENCIES, _CHROMA_FREQUENCIES = 12, 4
_YCBCR = np.array([[5, 9, 2], [-3, -5, 8], [8, -7, -1]], np.float64)
_PLAIN_GRADIENT_RATIO = 30
"""A cell is plain if its gradient is this many times below the image's mean."""
_MAX_PLAIN_FRACTION = 0.25
_BATCH_SIZE = 1024


class Signatures(NamedTuple):
    vectors: NDArray[np.int16]
    """One row per image: low-frequency DCT coefficients of its thumbnail."""
    radii: Doubles
    """Two images are similar if their distance is below the geometric mean of their radii."""


class SignatureBuilder:
    """Converts thumbnails to signatures in batches, so that only one batch of thumbnails is in memory."""

    def __init__(self, image_count: int) -> None:
        dimension = _LUMA_FREQUENCIES**2 + 2 * _CHROMA_FREQUENCIES**2
        self.signatures = Signatures(np.zeros((image_count, dimension), np.int16), np.zeros(image_count))
        self._pending: dict[int, bytes] = {}

    def add_thumbnail(self, index: int, thumbnail: bytes) -> None:
        self._pending[index] = thumbnail
        if len(self._pending) == _BATCH_SIZE:
            self.flush_batch()

    def flush_batch(self) -> None:
        thumbnails = np.frombuffer(b"".join(self._pending.values()), np.uint8)
        batch = compute_signatures(thumbnails.reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3))
        indices = list(self._pending)
        self.signatures.vectors[indices], self.signatures.radii[indices] = batch
        self._pending.clear()


def compute_signatures(thumbnails: Pixels) -> Signatures:
    """Return the signatures of RGB `thumbnails` with shape (N, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3)."""
    planes = np.moveaxis(thumbnails @ _YCBCR.T, 3, 0)
    frequency_counts = _LUMA_FREQUENCIES, _CHROMA_FREQUENCIES, _CHROMA_FREQUENCIES
    spectra = list(map(_compute_spectrum, planes, frequency_counts))
    vectors = np.concatenate(spectra, axis=1)
    # Without the mean color, a flat image has radius 0 and is similar to no other image.
    energy = sum((spectrum[:, 1:] ** 2).sum(1) for spectrum in spectra)
    radii = _compute_relative_radii(planes) * np.sqrt(energy)
    return Signatures(vectors.astype(np.int16), radii)


def _compute_spectrum(planes: Doubles, frequency_count: int) -> Doubles:
    """Return the lowest DCT coefficients of `planes`, weighted by frequency to favor edges over shading."""
    frequencies, positions = np.arange(frequency_count), np.arange(THUMBNAIL_SIZE) + 0.5
    basis = np.rint(64 * np.cos(np.outer(frequencies, positions) * np.pi / THUMBNAIL_SIZE))
    basis[0] = 45
    weights = np.sqrt(frequencies[:, None] ** 2 + frequencies**2).clip(1, 8)
    # The divisor keeps the coefficients of any 8-bit image within int16.
    spectrum: Doubles = np.rint(basis @ planes @ basis.T * weights / 2**20)
    return spectrum.reshape(len(planes), frequency_count**2)


def _compute_relative_radii(planes: Doubles) -> Doubles:
    """Return smaller radii for less detailed images: distinct glyphs are nearer than distinct scenes."""
    corner = planes[..., :-1, :-1]
    gradient = (abs(planes[..., 1:, :-1] - corner) + abs(planes[..., :-1, 1:] - corner)).sum(0)
    cell_count, total = (THUMBNAIL_SIZE - 1) ** 2, gradient.sum((1, 2))
    # The participation ratio is near 1 for texture everywhere and near 0 for one small object.
    coverage = total**2 / (cell_count * (gradient**2).sum((1, 2)).clip(min=1))
    plain_fraction = (_PLAIN_GRADIENT_RATIO * cell_count * gradient <= total[:, None, None]).mean((1, 2))
    radii = MAX_RELATIVE_RADIUS * coverage * (1 - plain_fraction / _MAX_PLAIN_FRACTION)
    return np.asarray(radii.clip(min=MIN_RELATIVE_RADIUS))
