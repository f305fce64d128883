"""A frozen backbone's feature maps, computed once on each node for all of a job's trials."""

import hashlib
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nasmith.data.cache import DiskCache
from nasmith.data.loaders import BatchLoader, ImageLoader, move_to_device_if_fits
from nasmith.settings import Settings
from nasmith.space import BackboneSplit

_VERSION = 2
_SHAPES_FILE = "shapes.json"
_BATCH_SIZE = 4


class FeatureLoader(BatchLoader):
    """Batches of cached feature maps. They are never augmented, which would require the backbone."""

    def __init__(self, maps: list[Tensor], images: ImageLoader, dtype: torch.dtype) -> None:
        self.device, self.input = images.device, images.input
        self._maps, self._images, self._dtype = maps, images, dtype

    def __len__(self) -> int:
        return min(len(self._images), len(self._maps[0]))

    def _load_batch(self, index: Tensor) -> tuple[list[Tensor], Any]:
        maps = (level.index_select(0, index.to(level.device)) for level in self._maps)
        return [x.to(self.device, self._dtype).permute(0, 3, 1, 2) for x in maps], self._images.get_targets(
            index
        )


def load_feature_maps(
    parts: BackboneSplit, images: ImageLoader, identity: object, bf16: bool, heartbeat: Callable[[], None]
) -> list[Tensor]:
    """Return the NHWC feature maps of `images` at each pyramid level, computing them on a cache miss.

    `identity` identifies the images in the cache key. `heartbeat` is called regularly, and may raise.
    """
    settings = Settings.load()
    with torch.random.fork_rng([]):
        backbone = parts.build_backbone()
    digest = hashlib.sha256(repr((_VERSION, identity, len(images), images.input, parts.key, bf16)).encode())
    for value in backbone.state_dict().values():
        digest.update(value.numpy().tobytes())

    def write_entry(directory: Path) -> None:
        store.reserve_space(2 * parts.value_count * len(images), int(settings.cache_gb * 1e9))
        backbone.to(images.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        for batch, _ in images.iterate_in_order(_BATCH_SIZE):
            heartbeat()
            with torch.no_grad(), torch.autocast(images.device.type, torch.bfloat16, enabled=bf16):
                maps = [level.bfloat16().permute(0, 2, 3, 1).contiguous().cpu() for level in backbone(batch)]
            for index, level in enumerate(maps):
                with (directory / f"{index}.bf16").open("ab") as file:
                    file.write(level.view(torch.uint8).numpy().data)
        (directory / _SHAPES_FILE).write_text(json.dumps([(len(images), *level.shape[1:]) for level in maps]))

    store, key = DiskCache(settings.ensure_directory("cache"), _load_entry), digest.hexdigest()[:32]
    levels = store.open(key) or store.build(key, write_entry, heartbeat)
    return [move_to_device_if_fits(level, images.device) for level in levels]


def _load_entry(directory: Path) -> list[Tensor] | None:
    """Memory-map the feature maps in `directory`, or return None if the entry is missing or corrupt."""
    try:
        shapes = json.loads((directory / _SHAPES_FILE).read_bytes())
        return [
            torch.from_file(f"{directory}/{i}.bf16", size=math.prod(shape), dtype=torch.bfloat16).view(shape)
            for i, shape in enumerate(shapes)
        ]
    except (OSError, RuntimeError, ValueError):
        return None
