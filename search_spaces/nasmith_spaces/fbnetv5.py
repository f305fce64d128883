"""FBNetV5's space (Wu et al., 2021): a mask over the blocks of four parallel paths."""

from collections.abc import Mapping, Sequence
from itertools import compress, pairwise
from typing import Any, ClassVar, Literal

from pydantic import Field

from nasmith.errors import SpecError
from nasmith.models.graph import Graph, GraphBuilder
from nasmith.pyramid.backbone_spec import BackboneSpec
from nasmith.pyramid.mask_space import MaskSpace
from nasmith.pyramid.neck_specs import PATH_COUNT, MaskedNeckSpec
from nasmith.pyramid.space import NeckConfig
from nasmith.schemas.data import Problem
from nasmith.space import Choice, Chooser, Decision, Design, Encoding, Space, compute_digest

BLOCK_LAYERS = (((2, False),) * 2, ((3, True),) * 2, ((3, True),) * 2, ((4, True), (6, True)))
"""For each path, the expansion and squeeze-and-excitation of FBNetV3-A's last two layers at its stride."""
FIRST_PATH_LEVEL = 2
SMALL_DEFAULTS = {"stages": 3, "width": 48, "head_depth": 1, "backbone_layers": 2}
PAPER_DEFAULTS = {"stages": 5, "width": 96, "head_depth": 3, "backbone_layers": 16}


class FbNetConfig(NeckConfig):
    pretrained: bool = False
    paper: bool = Field(False, description="Use all of FBNetV3-A as stage 0, and two layers per block.")
    stages: int | None = Field(None, ge=1, le=16, description="Searched stages: 3, or 5 with `paper`.")
    stacks: Literal[1] | None = Field(1, description="Always 1: `stages` sets the depth.")
    anytime: Literal[False] = False
    dropblock: float = Field(0, ge=0, le=0)


class FbNetSpace(MaskSpace[FbNetConfig]):
    """FBNetV5 masks: one row per stage, with a 1 for each path whose block runs."""

    config_type = FbNetConfig
    other_tasks = ("segmentation", "classification")
    named: ClassVar[Mapping[str, Encoding]] = {"fbnetv5-full": []}

    def __init__(self, config: FbNetConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.mask_shape = (self.config.stages or 0, PATH_COUNT)

    def get_default_settings(self, config: FbNetConfig) -> Mapping[str, Any]:
        defaults = PAPER_DEFAULTS if config.paper else SMALL_DEFAULTS
        max_layers = (PAPER_DEFAULTS if config.pretrained else defaults)["backbone_layers"]
        return {"backbone": "fbnetv3_b.ra2_in1k", "levels": 5, **defaults, "backbone_layers": max_layers}

    def sample(self, choose: Chooser) -> Encoding:
        return [
            [choose(Decision(f"{stage}.{path}", (0, 1), stage)) for path in range(PATH_COUNT)]
            for stage in range(1, self.mask_shape[0] + 1)
        ]

    def choices(self, encoding: Encoding) -> dict[str, Choice]:
        """An empty `encoding` enables every block."""
        rows = [[1] * PATH_COUNT] * self.mask_shape[0] if encoding == [] else encoding
        if not isinstance(rows, list | tuple) or any(not isinstance(row, list | tuple) for row in rows):
            raise SpecError(f"encoding: a mask is {self.mask_shape[0]} lists of {PATH_COUNT} zeros and ones")
        return {f"{stage}.{path}": bit for stage, row in enumerate(rows, 1) for path, bit in enumerate(row)}

    def get_backbone_spec(self, settings: NeckConfig) -> BackboneSpec:
        return super().get_backbone_spec(settings)._replace(first_level=FIRST_PATH_LEVEL)

    def get_neck_spec(self, encoding: Encoding) -> MaskedNeckSpec:
        layers = BLOCK_LAYERS if self.config.paper else tuple(block[:1] for block in BLOCK_LAYERS)
        return MaskedNeckSpec(tuple(map(tuple, encoding)), layers, self.task.first_read_path).prune()

    def graph(self, encoding: Encoding) -> Graph:
        neck, levels = self.get_neck_spec(encoding), range(FIRST_PATH_LEVEL, FIRST_PATH_LEVEL + PATH_COUNT)
        builder, nodes = GraphBuilder(levels), list(range(PATH_COUNT))
        for previous_row, row in pairwise([[1] * PATH_COUNT, *neck.mask]):
            inputs = list(nodes)
            for path in compress(range(PATH_COUNT), row):
                sources = (source for source in range(PATH_COUNT) if previous_row[source] or source == path)
                terms = [builder.resize(inputs[source], levels[source], levels[path]) for source in sources]
                nodes[path] = builder.conv(builder.add(terms), 5)
        return builder.finish(*nodes[neck.first_path :])

    def key(self, encoding: Encoding) -> str:
        return compute_digest(repr(self.get_neck_spec(encoding).mask))

    def baselines(self) -> Mapping[str, Sequence[Design]]:
        """Return other necks, or plain classifiers if the head reads only the coarsest path."""
        return super().baselines() if self.task.first_read_path < PATH_COUNT - 1 else Space.baselines(self)

    def scales(self) -> list[dict[str, int]]:
        scales = () if self.config.paper else ((32, 1), (48, 1), (64, 2))
        return [{"width": width, "head_depth": depth} for width, depth in scales]

    def proxy_settings(self) -> dict[str, Any]:
        return {}
