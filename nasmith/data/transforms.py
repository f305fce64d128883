"""Random augmentations of a batch of images."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nasmith.schemas.job_spec import Augment

MAX_CROP_ASPECT_RATIO = 4 / 3


def _sample_coordinates(images: Tensor, length: int, low: int, high: int, rng: torch.Generator) -> Tensor:
    """Return `arange(length)` for each of `images`, minus a random integer from `low` to `high` inclusive."""
    offsets = torch.randint(low, high + 1, (len(images), 1), generator=rng, device=images.device)
    return torch.arange(length, device=images.device) - offsets


def shift_and_flip(images: Tensor, flips: Tensor, shift: float, rng: torch.Generator) -> Tensor:
    """Shift the NHWC `images` by up to the fraction `shift`, and flip those in the mask `flips`.

    Both happen in one gather, with reflection padding.
    """
    image_count, height, width, channel_count = images.shape

    def sample_source_indices(length: int) -> Tensor:
        max_shift, last = round(shift * length), length - 1
        return last - (last - _sample_coordinates(images, length, -max_shift, max_shift, rng).abs()).abs()

    rows = sample_source_indices(height) + height * torch.arange(image_count, device=images.device)[:, None]
    columns = sample_source_indices(width)
    columns = torch.where(flips[:, None], width - 1 - columns, columns)
    pixel_indices = rows[:, :, None] * width + columns[:, None, :]
    return images.view(-1, channel_count).index_select(0, pixel_indices.flatten()).view(images.shape)


class Warp(NamedTuple):
    """A zoom, shift and flip for each image: in coordinates from -1 to 1, x maps to x * scale + shift."""

    scale: Tensor
    shift: Tensor

    @classmethod
    def sample(cls, flips: Tensor, augment: Augment, rng: torch.Generator) -> "Warp":
        """Sample a warp within the limits of `augment`, which flips the images in the mask `flips`."""
        zoom, dx, dy = torch.rand(3, len(flips), generator=rng, device=flips.device) * 2 - 1
        zoom = (1 + (augment.zoom or 0)) ** zoom
        scale = torch.stack([zoom, zoom], 1)
        if augment.crop:
            removed, stretch = torch.rand(2, len(flips), generator=rng, device=flips.device)
            side, ratio = (1 - augment.crop * removed).sqrt(), MAX_CROP_ASPECT_RATIO ** (stretch - 0.5)
            scale = scale / torch.stack([side * ratio, side / ratio], 1).clamp(max=1)
        # The margin that zooming and cropping create is added to the range of `augment.shift`.
        shift = torch.stack([dx, dy], 1) * ((scale - 1).abs() + 2 * (augment.shift or 0))
        return cls(torch.stack([torch.where(flips, -scale[:, 0], scale[:, 0]), scale[:, 1]], 1), shift)

    def apply_to_images(self, images: Tensor, size: tuple[int, int] | None = None) -> Tensor:
        """Warp the normalized NCHW `images` to `size`, and pad them with zero, which is the mean color."""
        return self._resample(images, "bilinear", size).contiguous(memory_format=torch.channels_last)

    def apply_to_masks(self, masks: Tensor, fill: int) -> Tensor:
        """Warp the NHW `masks`, and pad them with `fill`."""
        return (self._resample(masks[:, None].float() - fill, "nearest")[:, 0] + fill).to(masks.dtype)

    def get_pixel_transform(self, size: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scale and shift in pixel coordinates, for an image whose (width, height) is `size`."""
        return self.scale, (1 + self.shift - self.scale) * size / 2

    def _resample(self, planes: Tensor, mode: str, size: tuple[int, int] | None = None) -> Tensor:
        inverse = torch.cat([(1 / self.scale).diag_embed(), (-self.shift / self.scale)[..., None]], 2)
        grid = functional.affine_grid(
            inverse, [*planes.shape[:2], *(size or planes.shape[2:])], align_corners=False
        )
        return functional.grid_sample(planes, grid, mode, align_corners=False)


def apply_cutout(images: Tensor, fraction: float, rng: torch.Generator) -> Tensor:
    """Zero a random rectangle in each of the NCHW `images`, with `fraction` of its height and width."""
    if not fraction:
        return images
    rows, columns = (
        _sample_coordinates(images, length, 0, length - 1, rng).abs() < fraction * length / 2
        for length in images.shape[2:]
    )
    return images * ~(rows[:, None, :, None] & columns[:, None, None, :])
