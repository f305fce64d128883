"""Cells with one operation on each edge of a small DAG, as in NAS-Bench-201 (Dong and Yang, ICLR 2020)."""

from collections.abc import Callable
from typing import Any

from pydantic import Field, field_validator

from nasmith.config import Config
from nasmith.layout import BlockSpace, Layout
from nasmith.models.graph import Graph, GraphBuilder
from nasmith.space import Chooser, Decision, Encoding

OPS: dict[str, Callable[[GraphBuilder, int], int]] = {
    "none": lambda builder, x: builder.zero(),
    "skip_connect": lambda builder, x: x,
    "nor_conv_1x1": lambda builder, x: builder.conv(x, 1),
    "nor_conv_3x3": lambda builder, x: builder.conv(x, 3),
    "avg_pool_3x3": lambda builder, x: builder.pool("avg_pool", x, 3),
    "nor_conv_5x5": lambda builder, x: builder.conv(x, 5),
    "max_pool_3x3": lambda builder, x: builder.pool("max_pool", x, 3),
}


class CellConfig(Config):
    nodes: int = Field(4, ge=2, le=10, description="The node count, including the input and the output.")
    ops: tuple[str, ...] = Field(tuple(OPS)[:5], min_length=1)
    width: int = Field(16, ge=1, le=1024, description="The channel count of the first stage.")
    repeats: int = Field(5, ge=1, le=16, description="The number of cells per stage.")

    @field_validator("ops")
    @classmethod
    def _validate_ops(cls, ops: tuple[str, ...]) -> tuple[str, ...]:
        if unknown := [op for op in ops if op not in OPS]:
            hint = f"known: {', '.join(OPS)}. The `choices` space accepts any name"
            raise ValueError(f"unknown operation {unknown[0]!r:.60}; {hint}")
        return tuple(dict.fromkeys(ops))


class CellSpace(BlockSpace[CellConfig]):
    """One operation on each edge of a DAG; `op_ij` leads from node i to node j, which sums its edges."""

    config_type = CellConfig

    def sample(self, choose: Chooser) -> Encoding:
        names = (f"op_{i}{j}" for j in range(self.config.nodes) for i in range(j))
        return {name: choose(Decision(name, self.config.ops)) for name in names}

    def graph(self, encoding: Encoding) -> Graph:
        builder, nodes = GraphBuilder(), [0]
        for j in range(1, self.config.nodes):
            nodes.append(builder.add([OPS[encoding[f"op_{i}{j}"]](builder, nodes[i]) for i in range(j)]))
        return builder.finish(nodes[-1])

    def stack_blocks(self, block: Graph) -> Layout:
        layout, width = Layout(self.problem.size), self.config.width
        x = layout.normed_conv(0, width, 3)
        for stage in range(3):
            if stage:
                width *= 2
                pooled = layout.append("avg_pool", x, kernel=2, stride=2)
                shortcut = layout.append("conv", pooled, channels=width, kernel=1)
                x = layout.append("add", layout.cell(layout.cell(x, width, 3, stride=2), width, 3), shortcut)
            for _ in range(self.config.repeats):
                x = layout.append_block(block, x, width)
        layout.classify(layout.append("norm", x), self.problem.classes)
        return layout

    def scales(self) -> list[dict[str, int]]:
        return [{"width": w, "repeats": n} for w, n in [(8, 1), (16, 1), (16, 2), (16, 3), (16, 5)]]

    def proxy_settings(self) -> dict[str, Any]:
        return {"width": min(self.config.width, 16), "repeats": 1}
