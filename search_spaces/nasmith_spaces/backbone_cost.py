"""The stages and the costs of a timm model's variants, derived from as few profiles as possible."""

import math
import re
from collections.abc import Mapping
from functools import cache, cached_property, lru_cache, partial
from itertools import takewhile
from typing import Any

from torch import nn

from nasmith.errors import SpecError, format_exception
from nasmith.models.pretrained import get_pretrained_config, get_size_options
from nasmith.models.profiling import LayerCost, profile_layers, sum_layer_costs
from nasmith.schemas.cost import Cost
from nasmith_spaces.truncated_backbone import TruncatedBackbone

STAGE_PATTERN = re.compile(r"blocks\.\d+|layer\d+|stages\.\d+\.blocks")
"""The names of the stages in timm's EfficientNets and MobileNets, ResNets, and newer families."""
PROFILED_SIZE, VERIFIED_SIZE = 256, 100


class BackboneProfile:
    """The costs of a `TruncatedBackbone` at any size, with any blocks dropped."""

    def __init__(self, model: str, cut: int, head: str, num_classes: int) -> None:
        self._model, self._cut = model, cut
        self._build = cache(partial(TruncatedBackbone, model, cut, head, num_classes))  # on the meta device
        self._profile = cache(self._run_profile)
        config = get_pretrained_config(model, "space.models")
        self._native_size, self._is_fixed_size = config.input_size[-1], config.fixed_input_size

    def get_cost(self, size: int, drop: Mapping[str, int]) -> Cost:
        layers, network = self._get_layers(size)
        stages = {name: network.backbone.get_submodule(name) for name in drop}
        blocks = {
            f"backbone.{name}.{len(s) - i}.": s[-i]
            for name, s in stages.items()
            for i in range(1, drop[name] + 1)
        }
        layers = [layer for layer in layers if not layer.name.startswith(tuple(blocks))]
        params = _count_parameters(network) - sum(map(_count_parameters, blocks.values()))
        return sum_layer_costs(layers, params)._replace(family=self._model)

    def list_first_layers(self, size: int, fraction: float) -> list[str]:
        """Return the names of the first layers, up to `fraction` of the whole model's multiply-adds."""
        layers, names = self._get_layers(size)[0], []
        remaining_macs = fraction * sum(layer.macs for layer in layers)
        for layer in layers:
            if (remaining_macs := remaining_macs - layer.macs) < 0:
                break
            names.append(layer.name)
        return names

    @cached_property
    def stages(self) -> dict[str, int]:
        """By the name of each stage, how many of its last blocks are residual and can be dropped."""
        network = self._profile(self._native_size if self._is_fixed_size else PROFILED_SIZE)[1]
        counts = {
            name: len(list(takewhile(lambda block: getattr(block, "has_skip", True), list(stage)[:0:-1])))
            for name, stage in network.backbone.named_modules()
            if STAGE_PATTERN.fullmatch(name) and isinstance(stage, nn.Sequential)
        }
        return {name: count for name, count in counts.items() if count}

    @cached_property
    def _is_scalable(self) -> bool:
        """Whether the cost follows from the feature map sizes, as in a padded convolutional network."""
        if self._is_fixed_size:
            return False
        try:
            return self._scale_layers(VERIFIED_SIZE) == self._profile(VERIFIED_SIZE)[0]
        except SpecError:
            return False

    def _get_layers(self, size: int) -> tuple[list[LayerCost], Any]:
        if self._is_scalable:
            return self._scale_layers(size), self._profile(PROFILED_SIZE)[1]
        return self._profile(size)

    def _scale_layers(self, size: int) -> list[LayerCost]:
        layers = []
        for name, macs, shape in self._profile(PROFILED_SIZE)[0]:
            if len(shape) == 4 and shape[3] > 1:
                side = math.ceil(size * shape[3] / PROFILED_SIZE)
                macs, shape = macs * side**2 // shape[3] ** 2, (*shape[:2], side, side)
            layers.append(LayerCost(name, macs, shape))
        return layers

    def _run_profile(self, size: int) -> tuple[list[LayerCost], Any]:
        try:
            return profile_layers(partial(self._build, **get_size_options(self._model, size)), (size, size))
        except Exception as error:
            raise SpecError(
                f"space.models: {self._model} cannot be built at size {size} with cut {self._cut} "
                f"({format_exception(error):.300}). "
                f"Set space.sizes to [{self._native_size}], its native size, or space.cuts to [0]"
            ) from error


get_profile = lru_cache(256)(BackboneProfile)


@lru_cache(4096)
def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
