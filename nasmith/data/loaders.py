"""Builds augmented, normalized batches of decoded images on the training device."""

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn import functional

from nasmith.data.dataset import Dataset
from nasmith.data.transforms import Warp, apply_cutout, shift_and_flip
from nasmith.schemas.data import Input
from nasmith.schemas.job_spec import Augment
from nasmith.utils.seeding import create_rng

Batch = tuple[Any, Any]

_MAX_MEMORY_FRACTION = 0.1
CROP_OVERSAMPLING = 1.25


def move_to_device_if_fits(values: Tensor, device: torch.device) -> Tensor:
    """Copy `values` to `device` if that is a GPU and they take a small fraction of its free memory."""
    fits = device.type == "cuda" and values.nbytes < _MAX_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]
    return values.to(device) if fits else values


class BatchLoader(ABC):
    """Yields batches of network inputs and task-specific targets."""

    device: torch.device
    input: Input
    has_spatial_targets = False
    """Whether the targets have image coordinates, so that `warp_targets` must transform them."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _load_batch(self, indices: Tensor) -> Batch:
        """Return the samples `indices` without augmentation."""

    def warp_targets(self, targets: Any, warp: Warp) -> Any:
        """Return `targets` as they are after `warp` is applied to their images."""
        return targets

    def iterate_in_order(self, batch_size: int) -> Iterator[Batch]:
        """Yield every sample once, without augmentation, in batches of up to `batch_size`."""
        return map(self._load_batch, torch.arange(len(self), device=self.device).split(batch_size))

    def iterate_shuffled(
        self, batch_size: int, augment: Augment, seed: int, start_step: int = 0
    ) -> Iterator[Batch]:
        """Yield full batches of `batch_size` indefinitely, with `augment`, in a new order in each epoch.

        A batch depends only on `seed` and its step, so iteration can resume at `start_step`.
        """
        generator, steps_per_epoch = Generator(self.device), len(self) // batch_size

        def reseed_generator(*labels: object) -> Generator:
            return generator.manual_seed(create_rng(seed, *labels).getrandbits(63))

        initial_flips = torch.rand(len(self), generator=reseed_generator(), device=self.device) < 0.5
        for epoch in itertools.count(start_step // steps_per_epoch):
            order = torch.randperm(len(self), generator=reseed_generator(epoch), device=self.device)
            # Alternating flips cover both orientations of an image sooner than independent flips do.
            flips = (initial_flips ^ bool(epoch % 2)) & bool(augment.flip)
            for step in range(max(0, start_step - epoch * steps_per_epoch), steps_per_epoch):
                indices = order[step * batch_size : (step + 1) * batch_size]
                yield self._augment_batch(indices, flips[indices], augment, reseed_generator(epoch, step))

    def _augment_batch(self, indices: Tensor, flips: Tensor, augment: Augment, rng: Generator) -> Batch:
        """Return the samples `indices` for training. By default, only spatial targets imply augmentation."""
        if self.has_spatial_targets:
            return self._load_warped_batch(indices, flips, augment, rng)
        return self._load_batch(indices)

    def _load_warped_batch(self, indices: Tensor, flips: Tensor, augment: Augment, rng: Generator) -> Batch:
        """Return the samples `indices`, with the same random warp applied to each image and its targets."""
        (images, targets), warp = self._load_batch(indices), Warp.sample(flips, augment, rng)
        images = apply_cutout(warp.apply_to_images(images), augment.cutout, rng)
        return images, self.warp_targets(targets, warp)


class ImageLoader(BatchLoader):
    """Loads the images and class labels of `split` in `dataset`, resized and normalized for `input`."""

    def __init__(self, dataset: Dataset, split: str, device: torch.device) -> None:
        self.device, self._dataset = device, dataset
        self.images = move_to_device_if_fits(torch.from_numpy(dataset.splits[split].images), device)
        self.labels = torch.tensor(dataset.splits[split].labels, device=device)
        self._set_input(Input(dataset.summary.size))

    def __len__(self) -> int:
        return len(self.labels)

    def view(self, image_count: int | None, input_spec: Input) -> "ImageLoader":
        """Return a loader for `input_spec` over the first `image_count` images, without copying them."""
        view = copy.copy(self)
        view.images, view.labels = self.images[:image_count], self.labels[:image_count]
        view._set_input(input_spec)
        return view

    def get_inputs(self, indices: Tensor) -> Tensor:
        return self._normalize_images(self._load_pixels(indices))

    def get_targets(self, indices: Tensor) -> Any:
        return self.labels[indices]

    def _load_batch(self, indices: Tensor) -> Batch:
        return self.get_inputs(indices), self.get_targets(indices)

    def _augment_batch(self, indices: Tensor, flips: Tensor, augment: Augment, rng: Generator) -> Batch:
        if augment.crop and not self.has_spatial_targets:
            # A crop is cut from a larger image, or it would be blurrier than the images at inference.
            sizes = zip(self.input.size, self.images.shape[1:3], strict=True)
            height, width = (
                max(size, min(stored, round(CROP_OVERSAMPLING * size))) for size, stored in sizes
            )
            source = self.view(None, self.input._replace(size=(height, width))).get_inputs(indices)
            crops = Warp.sample(flips, augment, rng).apply_to_images(source, self.input.size)
            return apply_cutout(crops, augment.cutout, rng), self.get_targets(indices)
        if augment.zoom or self.has_spatial_targets:
            return self._load_warped_batch(indices, flips, augment, rng)
        images = self._load_pixels(indices)
        if augment.flip or augment.shift:
            images = shift_and_flip(images, flips, augment.shift or 0, rng)
        return apply_cutout(self._normalize_images(images), augment.cutout, rng), self.get_targets(indices)

    def _set_input(self, input_spec: Input) -> None:
        """Set `input` to `input_spec`, with the dataset's statistics as the default normalization."""
        size, mean, std = input_spec
        self.input = Input(size, mean or self._dataset.mean, std or self._dataset.std)
        # The values are repeated along a row, so that the arithmetic is vectorized over more than 3 channels.
        means, stds = (torch.tensor(values, device=self.device).repeat(size[1]) for values in self.input[1:])
        self._scale, self._offset = 1 / (255 * stds), -means / stds

    def _load_pixels(self, indices: Tensor) -> Tensor:
        """Return the images `indices` at the input size, as NHWC values from 0 to 255."""
        images = self.images.index_select(0, indices.to(self.images.device)).to(self.device)
        if images.shape[1:3] == self.input.size:
            return images
        # Only the CPU kernel can resize uint8 tensors.
        planes = (images.float() if images.is_cuda else images).permute(0, 3, 1, 2)
        resized = functional.interpolate(planes, self.input.size, mode="bicubic", antialias=True)
        return resized.clamp(0, 255).permute(0, 2, 3, 1).contiguous()

    def _normalize_images(self, images: Tensor) -> Tensor:
        """Convert the NHWC `images` to normalized NCHW floats in channels-last memory format."""
        normalized = torch.addcmul(self._offset, images.flatten(2).float(), self._scale)
        return normalized.view(images.shape).permute(0, 3, 1, 2)
