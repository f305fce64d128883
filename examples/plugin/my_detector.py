"""A detection head, and two spaces that use it: one with a neck, and one with a network of its own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nasmith.config import Config
from nasmith.models.graph import Graph, GraphBuilder
from nasmith.models.pyramid_network import PyramidNetwork, get_level_size
from nasmith.pyramid.space import NeckConfig, NeckSpace
from nasmith.schemas.data import Problem
from nasmith.space import Chooser, Decision, Encoding, Space
from nasmith.tasks.criterion import CriterionContext
from nasmith.tasks.detection.criterion import DetectionCriterion
from nasmith.tasks.head import Head, TowerSpec

LEVEL, STRIDE = 2, 4
MAX_DETECTIONS = 20
INITIAL_LOGIT = -4.0


def decode_centers(logits: Tensor, log_sizes: Tensor, size: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Return boxes, scores and labels at the peaks of `logits`, of shape (batch, positions, classes)."""
    height, width = (get_level_size(length, LEVEL) for length in size)
    heatmap = logits.sigmoid().transpose(1, 2).unflatten(2, (height, width))
    peaks = heatmap * (heatmap == functional.max_pool2d(heatmap, 3, 1, 1))
    scores, indices = peaks.flatten(1).topk(MAX_DETECTIONS)
    positions = indices % (height * width)
    centers = STRIDE * (torch.stack([positions % width, positions // width], -1) + 0.5)
    sizes = STRIDE * log_sizes.gather(1, positions[..., None].expand(-1, -1, 2)).clamp(max=6).exp()
    return torch.cat([centers - sizes / 2, centers + sizes / 2], -1), scores, indices // (height * width)


class CenterCriterion(DetectionCriterion):
    """Each box is the target of the one position that contains its center."""

    def __init__(self, context: CriterionContext, size: tuple[int, int]) -> None:
        super().__init__(context)
        self.size = size

    def compute_summed_loss(self, outputs: Any, targets: Sequence[Any]) -> tuple[Tensor, int]:
        logits, log_sizes = outputs[-1]
        expected, size_loss = torch.zeros_like(logits), 0.0
        for image, (corners, labels, crowd, _) in enumerate(targets):
            low, high = corners[~crowd].split(2, 1)
            column, row = ((low + high) / 2 / STRIDE).long().T
            positions = row * get_level_size(self.size[1], LEVEL) + column
            expected[image, positions, labels[~crowd]] = 1
            size_loss += (log_sizes[image, positions] - ((high - low) / STRIDE).log()).abs().sum()
        class_loss = functional.binary_cross_entropy_with_logits(logits, expected, reduction="sum")
        return class_loss + size_loss, int(expected.sum())

    def decode(self, outputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        return decode_centers(*outputs[-1], self.size)


class CenterDetector(PyramidNetwork):
    def decode(self, outputs: Sequence[Tensor], size: Sequence[int]) -> Any:
        return decode_centers(*outputs, size)


class CenterHead(Head):
    """Class heatmaps and box sizes on the finest level, with no anchors."""

    task = "detection"

    def list_towers(self) -> list[TowerSpec]:
        return [TowerSpec(self.num_classes, bias=INITIAL_LOGIT), TowerSpec(2, bias=1.5)]

    def get_network_class(self) -> type[PyramidNetwork]:
        return CenterDetector

    def create_criterion(self, context: CriterionContext) -> CenterCriterion:
        return CenterCriterion(context, self.input_size)


class TopDownSpace(NeckSpace[NeckConfig]):
    """A top-down pyramid, in which each merge may be followed by a convolution."""

    config_type = NeckConfig

    def sample(self, choose: Chooser) -> Encoding:
        return {f"conv{level}": choose(Decision(f"conv{level}", (0, 1))) for level in self.levels[:2]}

    def graph(self, encoding: Encoding) -> Graph:
        builder, nodes = GraphBuilder(self.levels), list(range(len(self.levels)))
        for index, level in reversed(list(enumerate(self.levels[:-1]))):
            merged = builder.add([nodes[index], builder.resize(nodes[index + 1], level + 1, level)])
            nodes[index] = builder.conv(merged, 3) if encoding.get(f"conv{level}") else merged
        return builder.finish(*nodes)


class PlainDetector(nn.Module):
    """Dilated convolutions at stride 4. With `decoded`, it returns final boxes in place of raw outputs."""

    def __init__(self, width: int, num_classes: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for in_channels, stride, dilation in ((3, 2, 1), (width, 2, 1), (width, 1, 2), (width, 1, 2)):
            convolution = nn.Conv2d(in_channels, width, 3, stride, dilation, dilation, bias=False)
            layers += [convolution, nn.BatchNorm2d(width), nn.ReLU()]
        self.body, self.decoded = nn.Sequential(*layers, nn.Conv2d(width, num_classes + 2, 1)), False

    def forward(self, images: Tensor) -> Any:
        values = self.body(images).flatten(2).transpose(1, 2)
        outputs = values[..., 2:] + INITIAL_LOGIT, values[..., :2] + 1.5
        return decode_centers(*outputs, images.shape[2:]) if self.decoded else [outputs]


class PlainDetectorSpace(Space[Config]):
    """A detector with no backbone or neck, at a searched width."""

    default_problem = Problem(task="detection")

    def sample(self, choose: Chooser) -> Encoding:
        return {"width": choose(Decision("width", (16, 24, 32)))}

    def build(self, encoding: Encoding) -> nn.Module:
        return PlainDetector(encoding["width"], self.problem.classes)

    def create_criterion(self, encoding: Encoding, context: CriterionContext) -> CenterCriterion:
        return CenterCriterion(context, self.problem.size)

    def wrap_for_onnx(self, network: Any, encoding: Encoding, stop: int | None = None) -> nn.Module:
        network.decoded = True
        return network
