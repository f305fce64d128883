"""Manually designed necks, which are the baselines of a neck search."""

from collections.abc import Mapping
from typing import ClassVar

from nasmith.models.graph import Graph, GraphBuilder
from nasmith.pyramid.space import NeckConfig, NeckSpace
from nasmith.space import Chooser, Decision, Encoding

NECK_NAMES = ("fpn", "panet")


class HandmadeNeckSpace(NeckSpace[NeckConfig]):
    """FPN (Lin et al., CVPR 2017), or PANet (Liu et al., CVPR 2018), which adds a bottom-up path."""

    config_type = NeckConfig
    named: ClassVar[Mapping[str, Encoding]] = {name: {"neck": name} for name in NECK_NAMES}

    def sample(self, choose: Chooser) -> Encoding:
        return {"neck": choose(Decision("neck", NECK_NAMES))}

    def graph(self, encoding: Encoding) -> Graph:
        builder = GraphBuilder(self.levels)
        nodes = {level: index for index, level in enumerate(self.levels)}

        def merge_levels(level: int, source_level: int) -> int:
            return builder.add([nodes[level], builder.resize(nodes[source_level], source_level, level)])

        # As in RetinaNet, the top-down path starts at the backbone's last level, not at the pooled levels.
        for level in reversed(self.levels[: 5 - self.get_backbone_spec(self.config).first_level]):
            nodes[level] = merge_levels(level, level + 1)
        nodes = {level: builder.conv(node, 3) for level, node in nodes.items()}
        for level in self.levels[1:] if encoding["neck"] == "panet" else ():
            nodes[level] = builder.conv(merge_levels(level, level - 1), 3)
        return builder.finish(*nodes.values())
