"""Renders an architecture as SVG: a block as a DAG, a neck by pyramid level, a supernet's mask as a grid."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise, product
from statistics import mean
from typing import Any

from markupsafe import Markup

from nasmith.models.graph import Graph
from nasmith.space import ArchitectureDescription, Encoding, Space
from nasmith_master.web.svg import COLORS, MUTED_COLOR, Point, Svg

GRAY = 7
"""The index of gray in `COLORS`, and the number of other colors."""
COLOR_INDEX_BY_OP = {"conv": 0, "max_pool": 1, "avg_pool": 1, "add": 2, "concat": 3}
ROW_HEIGHT, LEVEL_LABEL_WIDTH, BOX_SIZE = 58, 56, (46, 24)
SKIPPED_BOX_STYLE = {"fill": "white", "stroke": MUTED_COLOR, "stroke_dasharray": "2 3"}


def render_diagram(space: Space[Any], encoding: Encoding) -> Markup:
    """Return the diagram of `encoding`, of the type that `space.describe_architecture` selects."""
    description = space.describe_architecture(encoding)
    if description.diagram == "mask":
        return _render_mask(description)
    if description.diagram == "choices" or not (graph := space.graph(encoding)):
        return _render_choices(space, encoding)
    if description.diagram == "block":
        return _render_block(graph.canonicalize())
    return _render_pyramid(graph, description.first_level)


def _render_choices(space: Space[Any], encoding: Encoding) -> Markup:
    lines = [f"{name}: {choice}"[:70] for name, choice in space.choices(encoding).items()]
    width = 40 + 7 * max(map(len, lines), default=0)
    svg = Svg(width + 4, 32 * len(lines) + 2, "the choices")
    for row, line in enumerate(lines):
        svg.add_box((width / 2 + 2, 32 * row + 17), (width, 26), line, 0)
    return svg.to_markup()


def _render_block(graph: Graph) -> Markup:
    """Render `graph` in layers, each ordered by the mean position of its vertices' predecessors.

    A vertex is a (node index, layer) pair. An edge has a dummy vertex in each layer that it crosses, so it
    never passes behind a box. The last node, None, is the output.
    """
    nodes, depths = [*graph.nodes, None], list[int]()
    node_inputs = [sorted(set(node.inputs if node else graph.outputs)) for node in nodes]
    for inputs in node_inputs:
        depths.append(max((depths[i] + 1 for i in inputs), default=0))
    edges = [
        [(source, layer) for layer in range(depths[source], depths[target])] + [(target, depths[target])]
        for target, inputs in enumerate(node_inputs)
        for source in inputs
    ]
    predecessors = {vertex: set[tuple[int, int]]() for vertex in enumerate(depths)}
    for edge in edges:
        for upper, lower in pairwise(edge):
            predecessors.setdefault(lower, set()).add(upper)
    x: dict[tuple[int, int], float] = {}
    for layer in range(depths[-1] + 1):
        vertices = [vertex for vertex in predecessors if vertex[1] == layer]
        vertices.sort(key=lambda vertex: (mean([x[upper] for upper in predecessors[vertex]] or [0]), vertex))
        widths = [112 if depths[index] == layer else 20 for index, _ in vertices]
        left = -sum(widths) / 2
        for vertex, width in zip(vertices, widths, strict=True):
            x[vertex], left = left + width / 2, left + width
    center_x = max(map(abs, x.values())) + 60
    svg = Svg(2 * center_x, ROW_HEIGHT * depths[-1] + 32, "the block, from input to output")
    for edge in edges:
        path = f"M{x[edge[0]] + center_x:.0f} {ROW_HEIGHT * edge[0][1] + 29}"
        for upper, lower in pairwise(edge):
            x0, x1, y = x[upper] + center_x, x[lower] + center_x, ROW_HEIGHT * lower[1] + 3
            path += f"C{x0:.0f} {y - 14} {x1:.0f} {y - 18} {x1:.0f} {y}v26"
        svg.add_path(path, MUTED_COLOR)
    for i, node in enumerate(nodes):
        op, operands, kernel = node or ("output", (), 0)
        label = op.replace("_", " ") + (f" {kernel}x{kernel}" if kernel else "")
        label += f" of {len(operands)}" if len(operands) > len(node_inputs[i]) else ""
        center = x[i, depths[i]] + center_x, ROW_HEIGHT * depths[i] + 16
        svg.add_box(center, (100, 26), label, COLOR_INDEX_BY_OP.get(op, GRAY))
    return svg.to_markup()


def _render_pyramid(graph: Graph, level_offset: int) -> Markup:
    """Render the neck `graph` with one row for each pyramid level, numbered with `level_offset` added.

    Resampling is drawn as an edge between rows. A sum whose only consumer is a convolution shares its box.
    """
    nodes, levels = graph.nodes, [level + level_offset for level in graph.get_levels()]
    use_counts = Counter([*graph.outputs, *(i for node in nodes for i in node.inputs)])
    conv_inputs = (i for node in nodes if node.op == "conv" for i in node.inputs)
    fused_sums = {i for i in conv_inputs if nodes[i].op == "add" and use_counts[i] == 1}
    boxes = [i for i, node in enumerate(nodes) if node.op in ("input", "conv", "add") and i not in fused_sums]

    def find_source_boxes(inputs: tuple[int, ...], is_gate: bool = False) -> Iterator[tuple[int, bool]]:
        """Yield the nearest boxes upstream of `inputs`, each with whether its path has a gate."""
        for i in inputs:
            if i in boxes:
                yield i, is_gate
            else:
                yield from find_source_boxes(nodes[i].inputs, is_gate or nodes[i].op == "gate")

    columns: dict[int, int] = {}
    for i in boxes:
        column = max((columns[j] + 1 for j, _ in find_source_boxes(nodes[i].inputs)), default=0)
        while any(columns[j] == column and levels[j] == levels[i] for j in columns):
            column += 1
        columns[i] = column
    output_column, rows = max(columns.values()) + 1, [max(levels) - level for level in levels]
    has_gates = any(node.op == "gate" for node in nodes)
    svg = _create_level_grid(output_column, levels, "one stack of the neck, by pyramid level", has_gates)
    centers = {i: _get_center(columns[i], rows[i]) for i in boxes}
    outputs = [((i,), _get_center(output_column, rows[i])) for i in graph.outputs]
    for inputs, end in [*((nodes[i].inputs, centers[i]) for i in boxes), *outputs]:
        for j, is_gate in dict.fromkeys(find_source_boxes(inputs)):
            _draw_edge(svg, centers[j], end, rows[j] % GRAY, centers.values(), is_dashed=is_gate)
    for i in boxes:
        op, inputs, kernel = nodes[i]
        prefix = "+ " if fused_sums.intersection(inputs) else ""
        label = {"input": "in", "add": "+"}.get(op, f"{prefix}{kernel}x{kernel}")
        svg.add_box(centers[i], BOX_SIZE, label, GRAY if op == "input" else rows[i] % GRAY)
    for _, end in outputs:
        svg.add_box(end, BOX_SIZE, "out", GRAY)
    return svg.to_markup()


def _render_mask(description: ArchitectureDescription) -> Markup:
    """Render a supernet's mask with one column for each stage and one row for each path."""
    mask, path_count = description.mask, len(description.mask[0])
    levels, rows = list(range(2, path_count + 2)), range(path_count - 1, -1, -1)
    svg = _create_level_grid(len(mask) + 1, levels, "the blocks that run, by stage and path", has_gates=False)
    for stage, (previous, current) in enumerate(pairwise([[1] * path_count, *mask])):
        for target, source in product(range(path_count), repeat=2):
            if source == target or (current[target] and previous[source]):
                start, end = _get_center(stage, rows[source]), _get_center(stage + 1, rows[target])
                _draw_edge(svg, start, end, rows[source])
    for path, row in enumerate(rows):
        if path >= description.first_level:
            _draw_edge(svg, _get_center(len(mask), row), end := _get_center(len(mask) + 1, row), row)
            svg.add_box(end, BOX_SIZE, "out", GRAY)
        svg.add_box(_get_center(0, row), BOX_SIZE, "in", GRAY)
        for stage, is_active in enumerate(mask, 1):
            style = {} if is_active[path] else SKIPPED_BOX_STYLE
            svg.add_box(_get_center(stage, row), BOX_SIZE, "skip" if style else "block", row, **style)
    return svg.to_markup()


def _create_level_grid(last_column: int, levels: list[int], label: str, has_gates: bool) -> Svg:
    """Return an image with a labeled row for each of `levels`, and a legend if `has_gates`."""
    height = ROW_HEIGHT * (max(levels) - min(levels) + 1)
    svg = Svg(_get_center(last_column, 0)[0] + 26, height + 20 * has_gates, label)
    for level in sorted(set(levels), reverse=True):
        _, y = _get_center(0, max(levels) - level)
        svg.add_text((2, y), f"P{level}, 1/{2**level}", "start", fill=MUTED_COLOR)
    if has_gates:
        legend = "dashed: gates the other input by global pooling"
        svg.add_text((2, height + 8), legend, "start", fill=MUTED_COLOR)
    return svg


def _get_center(column: int, row: int) -> Point:
    return LEVEL_LABEL_WIDTH + 36 + 84 * column, ROW_HEIGHT * row + 34


def _draw_edge(
    svg: Svg, start: Point, end: Point, color_index: int, boxes: Iterable[Point] = (), is_dashed: bool = False
) -> None:
    """Connect the boxes at `start` and `end`, above the row of `start` if one of `boxes` lies between."""
    (x0, y0), (x1, y1) = start, end
    path, y = f"M{x0 + 23} {y0}", y0
    if any(box_y == y0 and x0 < box_x < x1 for box_x, box_y in boxes):
        y = y0 - 18 - 3 * (x0 // 84 % 4)
        path += f"C{x0 + 42} {y0} {x0 + 36} {y} {x0 + 58} {y}"
    path += f"H{x1 - 61}C{x1 - 42} {y} {x1 - 42} {y1} {x1 - 23} {y1}"
    # A dashed edge is offset, so that a solid edge from the same box does not cover it.
    style = {"stroke_dasharray": "4 3", "transform": "translate(0 6)"} if is_dashed else {}
    svg.add_path(path, COLORS[color_index], **style)
