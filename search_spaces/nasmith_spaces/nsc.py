"""BlockQNN's Network Structure Code (Zhong et al., CVPR 2018)."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any, ClassVar, Literal

from pydantic import Field

from nasmith.config import Config
from nasmith.errors import SpecError
from nasmith.layout import LARGE_INPUT_SIZE, BlockSpace, Layout, find_fill_width
from nasmith.models.graph import Graph, GraphBuilder
from nasmith.schemas.cost import Cost, WidthBudget
from nasmith.schemas.data import Problem
from nasmith.space import Choice, Chooser, Decision, Encoding

CONV, MAX_POOL, AVG_POOL, IDENTITY, ADD, CONCAT, TERMINAL = range(1, 8)
KERNELS = {CONV: (1, 3, 5), MAX_POOL: (1, 3), AVG_POOL: (1, 3)}
LAYER_FIELDS = ("type", "kernel", "pred1", "pred2")
WIDTH_STEP = 4


def _parse_block(layers: str) -> Encoding:
    """Parse comma-separated `layers`, each `type kernel pred1 pred2`."""
    return [[index, *map(int, layer.split())] for index, layer in enumerate(layers.split(","), 1)]


@lru_cache(16)  # the key, the cost and the features of a block are requested together
def decode_layers(layers: tuple[tuple[int, ...], ...]) -> Graph:
    builder, nodes, unused = GraphBuilder(), [0], set[int]()
    for index, op, kernel, first, second in layers[:-1]:
        if op == CONV:
            node = builder.conv(nodes[first], kernel)
        elif op in KERNELS:
            node = builder.pool("max_pool" if op == MAX_POOL else "avg_pool", nodes[first], kernel)
        elif op == IDENTITY:
            node = nodes[first]
        else:
            node = (builder.add if op == ADD else builder.concat)((nodes[first], nodes[second]))
        nodes.append(node)
        unused -= {first, second}
        unused.add(index)
    return builder.finish(builder.concat([nodes[i] for i in unused]))


class NscConfig(Config):
    max_layers: int = Field(23, ge=2, le=23, description="The layer limit, including the terminal layer.")
    skeleton: Literal["cifar", "imagenet"] | None = Field(None, description="Default: by input size.")
    width: int | None = Field(None, ge=1, le=1024, description="First stage's channels: 32 (CIFAR) or 64.")
    repeats: int | None = Field(None, ge=1, le=16, description="Blocks per stage: 2 (CIFAR) or 3.")
    fill: WidthBudget | None = Field(None, description="Without `width`, bounds on each block's width.")


class NscSpace(BlockSpace[NscConfig]):
    """BlockQNN blocks: a list of layers, each `[index, type, kernel, pred1, pred2]`."""

    config_type = NscConfig
    named: ClassVar[Mapping[str, Encoding]] = {
        "block-qnn-a": _parse_block(
            "4 0 0 0, 1 5 1 0, 5 0 1 2, 1 3 3 0, 1 1 1 0, 1 3 1 0, 2 1 6 0, 1 1 7 0, 1 5 1 0, 2 1 9 0,"
            "3 3 10 0, 1 3 1 0, 2 3 12 0, 7 0 0 0"
        ),
        "block-qnn-b": _parse_block(
            "4 0 0 0, 1 1 1 0, 1 3 1 0, 1 5 3 0, 5 0 3 4, 6 0 3 4, 1 3 6 0, 1 5 1 0, 3 3 8 0, 1 3 1 0,7 0 0 0"
        ),
        "block-qnn-s": _parse_block(
            "4 0 0 0, 1 3 1 0, 1 1 2 0, 2 3 3 0, 1 3 2 0, 1 5 5 0, 1 3 1 0, 5 0 6 7, 2 3 7 0, 1 1 1 0,"
            "5 0 7 10, 1 3 11 0, 1 3 10 0, 1 1 1 0, 7 0 0 0"
        ),
        "residual": _parse_block("4 0 0 0, 1 3 1 0, 1 3 2 0, 5 0 1 3, 7 0 0 0"),
    }

    def __init__(self, config: NscConfig, problem: Problem) -> None:
        skeleton = config.skeleton or ("imagenet" if min(problem.size) >= LARGE_INPUT_SIZE else "cifar")
        self.is_imagenet = skeleton == "imagenet"
        self.width = config.width or (64 if self.is_imagenet else 32)
        self.repeats = config.repeats or (3 if self.is_imagenet else 2)
        fill = None if config.width else config.fill
        width = None if fill else self.width
        resolved = {"skeleton": skeleton, "width": width, "repeats": self.repeats, "fill": fill}
        super().__init__(config.model_copy(update=resolved), problem)

    def sample(self, choose: Chooser) -> Encoding:
        layers = []
        for index in range(1, self.config.max_layers + 1):
            op = choose(Decision(f"{index}.type", self._list_layer_types(index), index))
            if op == TERMINAL:
                layers.append([index, TERMINAL, 0, 0, 0])
                break
            kernel = choose(Decision(f"{index}.kernel", KERNELS[op], index)) if op in KERNELS else 0
            preds = tuple(range(1, index)) or (0,)
            first = choose(Decision(f"{index}.pred1", preds, index))
            second = 0
            if op in (ADD, CONCAT):
                second = choose(Decision(f"{index}.pred2", tuple(i for i in preds if i != first), index))
            layers.append([index, op, kernel, first, second])
        return layers

    def _list_layer_types(self, index: int) -> tuple[int, ...]:
        if index == self.config.max_layers:
            return (TERMINAL,)
        merge_types = (ADD, CONCAT) if index > 2 else ()
        return (CONV, MAX_POOL, AVG_POOL, IDENTITY, *merge_types, *((TERMINAL,) if index > 1 else ()))

    def choices(self, encoding: Encoding) -> dict[str, Choice]:
        if not isinstance(encoding, list | tuple) or len(encoding) > self.config.max_layers:
            raise SpecError(f"encoding: a block is a list of at most {self.config.max_layers} layers")
        choices: dict[str, Choice] = {}
        for index, layer in enumerate(encoding, 1):
            if not isinstance(layer, list | tuple) or len(layer) != 5 or layer[0] != index:
                raise SpecError(f"encoding: layer {index} must be [{index}, {', '.join(LAYER_FIELDS)}]")
            op = layer[1]
            used_fields = (True, op in tuple(KERNELS), op != TERMINAL, op in (ADD, CONCAT))
            for field, value, is_used in zip(LAYER_FIELDS, layer[1:], used_fields, strict=True):
                if is_used or value != 0:
                    choices[f"{index}.{field}"] = value
        return choices

    def graph(self, encoding: Encoding) -> Graph:
        return decode_layers(tuple(map(tuple, encoding)))

    def cost(self, encoding: Encoding) -> Cost:
        return super().cost(encoding)._replace(trivial=all(layer[1] != CONV for layer in encoding))

    def density(self, encoding: Encoding) -> float:
        """Return edges per node of `encoding` before simplification, including its input and output."""
        sources = [layer[3] for layer in encoding[:-1]] + [layer[4] for layer in encoding[:-1] if layer[4]]
        output_count = len(encoding) - len(set(sources))
        return (len(sources) + output_count) / (len(encoding) + 1)

    def starts(self) -> list[Encoding]:
        residual = self.named["residual"]
        return [residual] if len(residual) <= self.config.max_layers else []

    def stack_blocks(self, block: Graph) -> Layout:
        build, budget = partial(self._build_layout, block), self.config.fill
        return build(find_fill_width(budget, build, WIDTH_STEP) if budget else self.width)

    def _build_layout(self, block: Graph, width: int) -> Layout:
        layout = Layout(self.problem.size)
        x = layout.append("conv", 0, channels=width, kernel=3)
        if self.is_imagenet:
            x = layout.cell(layout.append("max_pool", x, kernel=2, stride=2), width, 3)
        for stage in range(4 if self.is_imagenet else 3):
            if stage or self.is_imagenet:
                x = layout.append("max_pool", x, kernel=2, stride=2)
            for _ in range(self.repeats):
                x = layout.append_block(block, x, width << stage)
        layout.classify(x, self.problem.classes)
        return layout

    def scales(self) -> list[dict[str, int]]:
        larger = [(48, 1), (64, 1), (64, 2), (64, 3)] if self.is_imagenet else [(32, 2)]
        return [{"width": w, "repeats": n} for w, n in [(8, 1), (16, 1), (24, 1), (32, 1), *larger]]

    def proxy_settings(self) -> dict[str, Any]:
        if budget := self.config.fill:
            return {"fill": budget.model_dump() | {"share": budget.share / 2}}
        return {"width": min(self.width, 16), "repeats": 1}
