"""A backbone at one input size, as plain data."""

from functools import lru_cache
from typing import NamedTuple

from nasmith.errors import SpecError, format_exception
from nasmith.models.pretrained import get_pretrained_config
from nasmith.schemas.cost import Cost


class BackboneSpec(NamedTuple):
    """The arguments of `Backbone`. The feature cache's keys hash its repr."""

    name: str
    size: tuple[int, int]
    first_level: int
    max_layers: int | None = None

    @property
    def cost(self) -> Cost:
        return _profile_backbone(self)[0]

    @property
    def channels(self) -> tuple[int, ...]:
        return _profile_backbone(self)[1]

    @property
    def value_count(self) -> int:
        """The number of values in the feature maps of one image."""
        return sum(channels * self.get_area(index) for index, channels in enumerate(self.channels))

    def get_area(self, index: int) -> int:
        """Return height times width at the pyramid level `first_level + index`."""
        height, width = (-(-length // (1 << self.first_level + index)) for length in self.size)
        return height * width


@lru_cache(256)
def _profile_backbone(spec: BackboneSpec) -> tuple[Cost, tuple[int, ...]]:
    from nasmith.models.profiling import profile_module
    from nasmith.models.pyramid_network import Backbone

    get_pretrained_config(spec.name, "space.backbone")  # validates the name
    try:
        cost, module = profile_module(lambda: Backbone(*spec), spec.size)
    except Exception as error:
        message = f"space.backbone: {spec.name} cannot compute feature maps at input size {spec.size}"
        raise SpecError(f"{message}: {format_exception(error)}") from error
    return cost, tuple(module.channels)
