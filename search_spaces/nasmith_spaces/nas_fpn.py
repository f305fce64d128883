"""NAS-FPN's merging cells (Ghiasi et al., CVPR 2019)."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field

from nasmith.errors import SpecError
from nasmith.models.graph import Graph, GraphBuilder
from nasmith.pyramid.space import NeckConfig, NeckSpace
from nasmith.schemas.data import Problem
from nasmith.space import Choice, Chooser, Decision, Encoding

CELL_FIELDS = ("first", "second", "level", "op")
PUBLISHED_CELLS = [
    [1, 3, 4, "gp"],
    [1, 5, 4, "sum"],
    [0, 6, 3, "sum"],
    [6, 7, 4, "sum"],
    [7, 8, 5, "gp"],
    [6, 9, 7, "gp"],
    [9, 10, 6, "gp"],
]
BIDIRECTIONAL_CELLS = [
    [3, 2, 5, "sum"],
    [5, 1, 4, "sum"],
    [6, 0, 3, "sum"],
    [7, 6, 4, "sum"],
    [8, 5, 5, "sum"],
    [9, 3, 6, "sum"],
    [10, 4, 7, "sum"],
]
"""A top-down path followed by a bottom-up path, as in PANet."""


class NasFpnConfig(NeckConfig):
    cells: int | None = Field(None, ge=5, le=32, description="Cells per stack: 7, or 15 with `lite`.")


class NasFpnSpace(NeckSpace[NasFpnConfig]):
    """NAS-FPN necks: a list of merging cells, each `[first, second, level, op]`."""

    config_type = NasFpnConfig
    named_settings: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        f"r50-7@{width}": {"backbone": "resnet50.a1_in1k", "width": width, "stacks": 7, "head_depth": 4}
        for width in (256, 384)
    }
    named: ClassVar[Mapping[str, Encoding]] = dict.fromkeys(("nas-fpn", *named_settings), PUBLISHED_CELLS)

    def __init__(self, config: NasFpnConfig, problem: Problem) -> None:
        self.cell_count = config.cells or (15 if config.lite else 7)
        super().__init__(config.model_copy(update={"cells": self.cell_count}), problem)
        if self.cell_count < (level_count := len(self.levels)):
            raise SpecError(f"space.cells ({self.cell_count}) must be at least space.levels ({level_count})")

    def sample(self, choose: Chooser) -> Encoding:
        """The last cells are the outputs, one for each level, in any order."""
        cells, remaining_levels = [], list(self.levels)
        for cell in range(1, self.cell_count + 1):
            nodes = range(len(self.levels) + cell - 1)
            is_output = self.cell_count - cell < len(self.levels)
            first = choose(Decision(f"{cell}.first", tuple(nodes), cell))
            second = choose(Decision(f"{cell}.second", tuple(i for i in nodes if i != first), cell))
            levels = remaining_levels if is_output else self.levels[1:]
            level = choose(Decision(f"{cell}.level", tuple(levels), cell))
            cells.append([first, second, level, choose(Decision(f"{cell}.op", ("sum", "gp"), cell))])
            if is_output:
                remaining_levels.remove(level)
        return cells

    def choices(self, encoding: Encoding) -> dict[str, Choice]:
        cells = encoding if isinstance(encoding, list | tuple) else ()
        is_well_formed = all(isinstance(cell, list | tuple) and len(cell) == 4 for cell in cells)
        if len(cells) != self.cell_count or not is_well_formed:
            raise SpecError(f"encoding: expected {self.cell_count} cells, each [{', '.join(CELL_FIELDS)}]")
        return {
            f"{index}.{field}": value
            for index, cell in enumerate(cells, 1)
            for field, value in zip(CELL_FIELDS, cell, strict=True)
        }

    def graph(self, encoding: Encoding) -> Graph:
        builder, levels = GraphBuilder(self.levels), list(self.levels)
        nodes, unused, outputs = list(range(len(levels))), set(range(len(levels))), {}
        for cell, (first, second, level, op) in enumerate(encoding, 1):
            coarse, fine = (second, first) if levels[second] > levels[first] else (first, second)
            terms = [builder.resize(nodes[i], levels[i], level) for i in (coarse, fine)]
            if op == "gp":
                terms[1] = builder.gate(terms[1], by=terms[0])
            unused -= {first, second}
            if is_output := self.cell_count - cell < len(self.levels):
                unused_at_level = {i for i in unused if levels[i] == level}
                terms += [nodes[i] for i in unused_at_level]
                unused -= unused_at_level
            unused.add(len(nodes))
            nodes.append(builder.conv(builder.add(terms), 3))
            levels.append(level)
            if is_output:
                outputs[level] = nodes[-1]
        return builder.finish(*(outputs[level] for level in self.levels))

    def starts(self) -> list[Encoding]:
        return [PUBLISHED_CELLS, BIDIRECTIONAL_CELLS] if (self.cell_count, len(self.levels)) == (7, 5) else []
