"""Each type of neck as plain data, from which its module's arguments and its cost are derived.

Each `accumulate_cost` adds the neck's cost to `counter`, and returns whether the heads depend on the
backbone's last feature map.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from nasmith.models.graph import Graph
from nasmith.pyramid.backbone_spec import BackboneSpec
from nasmith.pyramid.cost_counter import CostCounter

if TYPE_CHECKING:
    from nasmith.models.layers import Neck

PATH_COUNT = 4


class NeckContext(NamedTuple):
    """The parts of the surrounding network that a neck's structure depends on."""

    backbone: BackboneSpec
    level_count: int
    head_level_count: int
    stack_count: int
    anytime: bool


class StackedNeckSpec(NamedTuple):
    """Stacked copies of `graph`. `GraphNeck` documents the other fields."""

    graph: Graph
    dropblock: float = 0
    fusion: str = "sum"
    efficientdet: bool = False

    def get_module_class(self) -> type[Neck]:
        from nasmith.models.necks.graph_neck import GraphNeck

        return GraphNeck

    def get_arguments(self, context: NeckContext) -> dict[str, Any]:
        graph = self.graph.canonicalize()
        dead_nodes = _find_dead_nodes(graph, context)
        arguments = {name: value for name, value in self._asdict().items() if name != "graph"}
        arguments |= {"stacks": context.stack_count, "dead_nodes": dead_nodes if any(dead_nodes) else ()}
        return {**arguments, "nodes": list(map(tuple, graph.nodes)), "outputs": graph.outputs}

    def accumulate_cost(self, context: NeckContext, counter: CostCounter) -> bool:
        dead_nodes, levels = _find_dead_nodes(self.graph, context), self.graph.get_levels()
        areas = [context.backbone.get_area(level - levels[0]) for level in levels]
        channels = context.backbone.channels
        for index, in_channels in enumerate(channels):
            if self.efficientdet or index in dead_nodes[0]:
                counter.add_layer([areas[index]], channels=in_channels)
            else:
                counter.add_projection(areas[index], in_channels)
        if self.efficientdet and len(channels) < context.level_count and len(channels) not in dead_nodes[0]:
            counter.add_projection(areas[len(channels) - 1], channels[-1])
        for stack, stack_dead_nodes in enumerate(dead_nodes):
            for index, (op, inputs, _) in enumerate(self.graph.nodes):
                if index in stack_dead_nodes:
                    continue
                for i in inputs:
                    if self.efficientdet and stack == 0 and i < len(channels):
                        counter.add_projection(areas[i], channels[i])
                if op == "add" and self.fusion != "sum":
                    counter.add_layer([areas[index]], len(inputs))
                elif op == "conv":
                    counter.add_layer([areas[index]])
                    counter.add_conv3x3([areas[index]])
                    counter.add_norm([areas[index]])
        return len(channels) - 1 not in dead_nodes[0]


def _find_dead_nodes(graph: Graph, context: NeckContext) -> list[list[int]]:
    """Return, for each stack, the indices of the nodes of `graph` that no head depends on."""
    used_levels = head_levels = set(range(context.head_level_count))
    dead_nodes: list[list[int]] = []
    for stack in reversed(range(context.stack_count)):
        live = graph.find_dependencies(graph.outputs[index] for index in used_levels)
        used_levels = {index for index in live if index < context.level_count}
        if stack == 0:  # each level above the backbone's last is pooled from the level below it
            live.update(range(len(context.backbone.channels) - 1, max(used_levels)))
        elif context.anytime:
            used_levels |= head_levels
        dead_nodes.insert(0, [index for index in range(len(graph.nodes)) if index not in live])
    return dead_nodes


class ImplicitNeckSpec(NamedTuple):
    """The arguments of `ImplicitNeck`. Its cost includes all `max_steps` steps."""

    # Stored architecture keys hash these values, so their order must not change.
    links: tuple[tuple[int, ...], ...]
    dense: bool
    blocks: bool
    solver: str
    max_steps: int
    tolerance: float

    def get_module_class(self) -> type[Neck]:
        from nasmith.models.necks.implicit import ImplicitNeck

        return ImplicitNeck

    def get_arguments(self, context: NeckContext) -> dict[str, Any]:
        return self._asdict()

    def accumulate_cost(self, context: NeckContext, counter: CostCounter) -> bool:
        areas = [context.backbone.get_area(index) for index in range(context.level_count)]
        for area, channels in zip(areas, context.backbone.channels, strict=False):
            counter.add_projection(area, channels)
        step_areas = [[area] * self.max_steps for area in areas]
        areas_by_conv = defaultdict[object, list[int]](list)
        for target, sources in enumerate(self.links):
            for _ in range(2 * self.blocks):
                counter.add_conv3x3(step_areas[target])
                counter.add_norm(step_areas[target])
            counter.add_layer(step_areas[target])
            counter.add_norm(step_areas[target])
            for source in sources:
                if self.dense and source >= target:
                    counter.add_conv(step_areas[source], counter.width)
                    continue
                for level in range(source + 1, target + 1) or [source]:
                    conv_key = (source, target, level) if self.dense else source - target
                    areas_by_conv[conv_key] += step_areas[level]
        for conv_areas in areas_by_conv.values():
            counter.add_conv3x3(conv_areas)
        if self.solver == "broyden":
            counter.macs += 4 * counter.width * sum(areas) * sum(range(self.max_steps - 1))
        used_levels = {0}
        for _ in range(self.max_steps):
            used_levels |= {source for target in used_levels for source in self.links[target]}
        return context.head_level_count > 1 or max(used_levels) >= len(context.backbone.channels) - 1


class MaskedNeckSpec(NamedTuple):
    """The arguments of `MultiPathNeck`: parallel paths, with a block wherever `mask` has a 1."""

    mask: Sequence[Sequence[int]]
    layers: Sequence[Sequence[tuple[int, bool]]]
    first_path: int
    """The finest path that the heads read."""

    def prune(self) -> MaskedNeckSpec:
        """Return the spec without the blocks that no head depends on."""
        rows, used_paths = list[tuple[int, ...]](), set(range(self.first_path, PATH_COUNT))
        for row in reversed(self.mask):
            # A block in the next stage reads every enabled block of this stage.
            paths = range(PATH_COUNT) if rows and any(rows[0]) else used_paths
            rows.insert(0, tuple(int(bool(enabled) and path in paths) for path, enabled in enumerate(row)))
            used_paths |= {path for path, enabled in enumerate(rows[0]) if enabled}
        return self._replace(mask=tuple(rows))

    def get_module_class(self) -> type[Neck]:
        from nasmith.models.necks.multi_path import MultiPathNeck

        return MultiPathNeck

    def get_arguments(self, context: NeckContext) -> dict[str, Any]:
        return {**self._asdict(), "levels": context.head_level_count}

    def accumulate_cost(self, context: NeckContext, counter: CostCounter) -> bool:
        for path, channels in enumerate(context.backbone.channels):
            areas, block_count = [context.backbone.get_area(path)], sum(row[path] for row in self.mask)
            if path >= self.first_path:
                counter.add_projection(areas[0], channels)
            for expansion, squeeze_excite in [*self.layers[path]] * block_count:
                hidden, squeezed = channels * expansion, max(1, channels // 4)
                for fan_in in (channels, 5 * 5):
                    counter.add_conv(areas, fan_in, hidden)
                    counter.add_norm(areas, hidden)
                    counter.add_layer(areas, channels=hidden)
                for fan_in, out_channels in ((hidden, squeezed), (squeezed, hidden)) * squeeze_excite:
                    counter.add_conv([1], fan_in, out_channels)
                    counter.add_layer([1], out_channels, out_channels)  # the bias and the activation
                counter.add_conv(areas, hidden, channels)
                counter.add_norm(areas, channels)
        return True


NeckSpec = StackedNeckSpec | ImplicitNeckSpec | MaskedNeckSpec
