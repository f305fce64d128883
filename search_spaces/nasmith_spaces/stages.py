"""A space of classifiers in which each stage has its own width, depth, downsampling and block."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any, ClassVar

from pydantic import Field

from nasmith.config import Config
from nasmith.layout import LARGE_INPUT_SIZE, Layout, LayoutSpace, find_fill_width
from nasmith.models.graph import Graph
from nasmith.schemas.cost import WidthBudget
from nasmith.schemas.data import Problem
from nasmith.space import Chooser, Decision, Encoding
from nasmith_spaces.nsc import NscSpace, decode_layers

WIDTH_FACTORS = (0.5, 0.75, 1, 1.5)
DEPTHS = (1, 2, 3)
DOWNSAMPLINGS = ("stride", "max_pool")
BLOCKS = ("plain", "residual", "inverted", "block-qnn-s", "block-qnn-b")
INVERTED_EXPANSION = 3
FIELDS = ("downsample", "width", "block", "depth")
START_BLOCKS = (("plain", "residual"), ("plain", "plain"), ("residual", "residual"))
"""The blocks of each start's first stage and of its later stages."""


class StagesConfig(Config):
    width: int | None = Field(None, ge=1, le=1024, description="The first stage's base width. Default: 32.")
    repeats: int = Field(1, ge=1, le=16, description="A factor on the depth of every stage.")
    fill: WidthBudget | None = Field(None, description="Without `width`, bounds on each network's width.")


class StagesSpace(LayoutSpace[StagesConfig]):
    """Networks trained from scratch, with a choice of width, depth, downsampling and block in each stage."""

    config_type = StagesConfig
    max_fill_ratio: ClassVar[int] = 8

    def __init__(self, config: StagesConfig, problem: Problem) -> None:
        fill = None if config.width else config.fill
        resolved = {"width": None if fill else config.width or 32, "fill": fill}
        super().__init__(config.model_copy(update=resolved), problem)
        self._is_large = min(problem.size) >= LARGE_INPUT_SIZE
        self._stages = range(1, 5 if self._is_large else 4)

    def sample(self, choose: Chooser) -> Encoding:
        encoding = {}
        for stage in self._stages:
            downsamplings = DOWNSAMPLINGS if stage > 1 or self._is_large else ("none", *DOWNSAMPLINGS)
            for field, options in zip(FIELDS, (downsamplings, WIDTH_FACTORS, BLOCKS, DEPTHS), strict=True):
                encoding[f"{stage}.{field}"] = choose(Decision(f"{stage}.{field}", options))
        return encoding

    def layout(self, encoding: Encoding) -> Layout:
        build, budget = partial(self._build_layout, encoding), self.config.fill
        return build(find_fill_width(budget, build, 2) if budget else self.config.width or 0)

    def _build_layout(self, encoding: Mapping[str, Any], width: int) -> Layout:
        layout = Layout(self.problem.size)
        x = layout.normed_conv(0, _round_channels(width / 2), 3, stride=1 + self._is_large)
        for stage in self._stages:
            downsampling, factor, block, depth = (encoding[f"{stage}.{field}"] for field in FIELDS)
            channels = _round_channels(factor * (width << stage - 1))
            x = layout.append(
                "conv", layout.relu(x), channels=channels, kernel=3, stride=1 + (downsampling == "stride")
            )
            if downsampling == "max_pool":
                x = layout.append("max_pool", x, kernel=2, stride=2)
            x = layout.append("norm", x)
            for _ in range(depth * self.config.repeats):
                x = _append_block(layout, block, x, channels)
        layout.classify(x, self.problem.classes)
        return layout

    def starts(self) -> list[Encoding]:
        """Return shallow networks that pool early, which train fastest to a given accuracy."""
        return [
            {
                f"{stage}.{field}": choice
                for stage in self._stages
                for field, choice in zip(FIELDS, ("max_pool", 1, blocks[stage > 1], 1), strict=True)
            }
            for blocks in START_BLOCKS
        ]

    def scales(self) -> list[dict[str, int]]:
        return [{"width": width} for width in (8, 16, 24, 32, 48, 64, 96)]


def _round_channels(count: float) -> int:
    """Round to a multiple of 8, on which CPU kernels are fastest, or of 2 in a very narrow network."""
    step = 8 if count >= 6 else 2
    return step * max(1, round(count / step))


def _append_block(layout: Layout, block: str, x: int, channels: int) -> int:
    if block == "plain":
        return layout.cell(x, channels, 3)
    if block == "inverted":
        return layout.append_inverted_block(x, channels, INVERTED_EXPANSION)
    return layout.append_block(_get_nsc_graph(block), x, channels)


@cache
def _get_nsc_graph(name: str) -> Graph:
    return decode_layers(tuple(map(tuple, NscSpace.named[name]))).canonicalize()
