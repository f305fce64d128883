"""The base class and the building blocks of necks. Exports include their source."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor, nn
from torch.nn import functional


def build_conv3x3(
    in_channels: int, out_channels: int, separable: bool, bias: bool = False, stride: int = 1
) -> nn.Sequential:
    """Return a 3x3 convolution, or a depthwise and a pointwise one if `separable`."""
    if not separable:
        return nn.Sequential(nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=bias))
    depthwise = nn.Conv2d(in_channels, in_channels, 3, stride, padding=1, groups=in_channels, bias=False)
    return nn.Sequential(depthwise, nn.Conv2d(in_channels, out_channels, 1, bias=bias))


def build_projection(in_channels: int, out_channels: int) -> nn.Module:
    """Return a 1x1 convolution with a batch norm, or the identity if the channel counts are equal."""
    if in_channels == out_channels:
        return nn.Identity()
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, 1, bias=False), nn.BatchNorm2d(out_channels))


def resize_nearest(x: Tensor, size: Sequence[int]) -> Tensor:
    return x if tuple(x.shape[2:]) == tuple(size) else functional.interpolate(x, tuple(size), mode="nearest")


def downsample_max(x: Tensor, level_count: int, overlap: bool = False) -> Tensor:
    """Max pool `x` with a stride of 2 ** `level_count`, if that is above 1. `overlap` widens the kernel."""
    if level_count <= 0:
        return x
    if overlap:
        return functional.max_pool2d(x, 2**level_count + 1, 2**level_count, 2 ** (level_count - 1))
    return functional.max_pool2d(x, 2**level_count, ceil_mode=True)


class Neck(nn.Module):
    """Converts a backbone's feature maps, up to stride 32, to a pyramid of `level_count` levels.

    The heads take `out_channels`, `separable` and `activation` from their neck.
    """

    activation: type[nn.ReLU | nn.SiLU] = nn.ReLU

    def __init__(self, width: int, level_count: int, separable: bool, stack_count: int = 1):
        super().__init__()
        self.out_channels, self.level_count = width, level_count
        self.separable, self.stack_count = separable, stack_count

    def iterate_pyramids(self, features: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Yield the pyramid after each stack. It and `features` are ordered from fine to coarse."""
        raise NotImplementedError

    def forward(self, features: Mapping[str, Tensor]) -> OrderedDict[str, Tensor]:
        """Return the last stack's pyramid, with the signature of torchvision's FeaturePyramidNetwork."""
        *_, pyramid = self.iterate_pyramids(list(features.values()))
        return OrderedDict((f"p{level}", x) for level, x in enumerate(pyramid, 3))
