"""A network with a neck as plain data, from which its cost and its modules are derived."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from nasmith.pyramid.backbone_spec import BackboneSpec
from nasmith.pyramid.cost_counter import CostCounter
from nasmith.pyramid.neck_specs import MaskedNeckSpec, NeckContext, NeckSpec
from nasmith.schemas.cost import Cost
from nasmith.tasks.head import Head

if TYPE_CHECKING:
    from nasmith.models.layers import Neck
    from nasmith.models.pyramid_network import NeckWithHeads


class PyramidModelSpec(NamedTuple):
    backbone: BackboneSpec
    neck: NeckSpec
    head: Head
    level_count: int
    width: int
    stack_count: int
    head_depth: int
    separable: bool
    anytime: bool

    def get_neck_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments of the neck's class, as literals."""
        shared = {"channels": self.backbone.channels, "width": self.width, "separable": self.separable}
        return shared | self.neck.get_arguments(self._get_neck_context())

    def get_network_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments of the network's class, as literals."""
        shared = {"depth": self.head_depth, "level_count": self.head.level_count}
        towers = [
            {**shared, "output_shape": (anchor_count, value_count), "bias": bias}
            for value_count, anchor_count, bias in self.head.list_towers()
        ]
        top = {"towers": towers, "anytime": self.anytime}
        return {"backbone": self.backbone._asdict(), "top": top, **self.head.get_network_arguments()}

    def build_neck(self) -> Neck:
        return self.neck.get_module_class()(**self.get_neck_arguments())

    def build_top(self) -> NeckWithHeads:
        """Build everything that follows the backbone."""
        from nasmith.models.pyramid_network import NeckWithHeads

        return NeckWithHeads(self.build_neck(), **self.get_network_arguments()["top"])

    def build_network(self) -> Any:
        return self.head.get_network_class()(self.build_neck(), **self.get_network_arguments())

    def compute_cost(self) -> Cost:
        """Return the cost. Every exit's heads add parameters, but inference runs only one exit's."""
        counter = CostCounter(self.backbone.cost, self.width, self.separable)
        uses_whole_backbone = self.neck.accumulate_cost(self._get_neck_context(), counter)
        first_index = self.neck.first_path if isinstance(self.neck, MaskedNeckSpec) else 0
        areas = [self.backbone.get_area(first_index + index) for index in range(self.head.level_count)]
        params_without_heads = counter.params
        for value_count, anchor_count, _ in self.head.list_towers():
            for _ in range(self.head_depth):
                counter.add_conv3x3(areas)
                counter.add_layer(areas, params=2 * self.width * len(areas))  # a batch norm per level
                counter.add_layer(areas)
            counter.add_conv3x3(areas, anchor_count * value_count)
            counter.params += anchor_count * value_count
        counter.params += (counter.params - params_without_heads) * (self.stack_count - 1) * self.anytime
        return counter.get_cost(trivial=not uses_whole_backbone)

    def _get_neck_context(self) -> NeckContext:
        head_level_count = self.head.level_count
        return NeckContext(self.backbone, self.level_count, head_level_count, self.stack_count, self.anytime)
