"""Accumulates the cost of a neck and its heads without building them."""

from collections.abc import Sequence

from nasmith.schemas.cost import Cost


class CostCounter:
    """Each `add_` method counts one module that runs once per entry of `areas` (height times width).

    Output channel counts default to `width`.
    """

    def __init__(self, initial_cost: Cost, width: int, separable: bool) -> None:
        self.params, self.macs = initial_cost.params or 0, initial_cost.macs or 0
        self.activations, self.layers = initial_cost.activations, initial_cost.layers
        self.width, self._separable = width, separable

    def add_layer(self, areas: Sequence[int], params: int = 0, channels: int | None = None) -> None:
        """Count a module without multiply-adds."""
        self.params += params
        self.activations += (channels or self.width) * sum(areas)
        self.layers += len(areas)

    def add_conv(self, areas: Sequence[int], fan_in: int, out_channels: int | None = None) -> None:
        """Count a convolution without bias that takes `fan_in` multiply-adds per output value."""
        weight_count = fan_in * (out_channels or self.width)
        self.macs += weight_count * sum(areas)
        self.add_layer(areas, weight_count, out_channels)

    def add_conv3x3(self, areas: Sequence[int], out_channels: int | None = None) -> None:
        if self._separable:
            self.add_conv(areas, 9)
        self.add_conv(areas, self.width if self._separable else 9 * self.width, out_channels)

    def add_norm(self, areas: Sequence[int], channels: int | None = None) -> None:
        self.add_layer(areas, 2 * (channels or self.width), channels)

    def add_projection(self, area: int, in_channels: int) -> None:
        if in_channels == self.width:
            return self.add_layer([area])
        self.add_conv([area], in_channels)
        return self.add_norm([area])

    def get_cost(self, trivial: bool) -> Cost:
        return Cost(self.params, self.macs, None, self.activations, self.layers, trivial)
