"""Manually designed classifiers at any width, which are the baselines of a search."""

from nasmith.config import Config
from nasmith.layout import LARGE_INPUT_SIZE, Layout, LayoutSpace
from nasmith.space import Chooser, Decision, Encoding

# The expansion, channels at width 32, block count and stride of each stage (Sandler et al., CVPR 2018).
MOBILENET_V2_STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


class HandmadeSpace(LayoutSpace[Config]):
    """A ResNet or a MobileNetV2 of a given width."""

    def sample(self, choose: Chooser) -> Encoding:
        encoding = {
            "family": choose(Decision("family", ("resnet", "mobilenet_v2"))),
            "width": choose(Decision("width", tuple(range(2, 129)))),
        }
        if encoding["family"] == "resnet":
            encoding["repeats"] = choose(Decision("repeats", tuple(range(1, 10))))
        return encoding

    def layout(self, encoding: Encoding) -> Layout:
        layout, is_large = Layout(self.problem.size), min(self.problem.size) >= LARGE_INPUT_SIZE
        if encoding["family"] == "resnet":
            x = _append_resnet(layout, encoding["width"], encoding["repeats"], is_large)
        else:
            x = _append_mobilenet_v2(layout, encoding["width"], is_large)
        layout.classify(x, self.problem.classes)
        return layout


def _append_resnet(layout: Layout, width: int, repeats: int, is_large: bool) -> int:
    """Append a ResNet of basic blocks (He et al., CVPR 2016), in its ImageNet form if `is_large`."""
    x = layout.normed_conv(0, width, 7, stride=2) if is_large else layout.normed_conv(0, width, 3)
    if is_large:
        x = layout.append("max_pool", x, kernel=2, stride=2)
    for stage in range(4 if is_large else 3):
        for block in range(repeats):
            channels, stride = width << stage, 2 if stage and not block else 1
            shortcut = layout.cell(x, channels, 1, stride) if stride > 1 else layout.relu(x)
            x = layout.append("add", layout.cell(layout.cell(x, channels, 3, stride), channels, 3), shortcut)
    return x


def _append_mobilenet_v2(layout: Layout, width: int, is_large: bool) -> int:
    """Append a MobileNetV2. Unless `is_large`, its first two strides are 1, as is common on CIFAR."""
    x = layout.relu(layout.normed_conv(0, width, 3, stride=2 if is_large else 1))
    for stage, (expansion, base_channels, block_count, first_stride) in enumerate(MOBILENET_V2_STAGES):
        channels = max(2, round(base_channels * width / 32))
        for block in range(block_count):
            stride = first_stride if not block and (is_large or stage > 1) else 1
            x = layout.append_inverted_block(x, channels, expansion, stride)
    return layout.normed_conv(x, 40 * width, 1)
