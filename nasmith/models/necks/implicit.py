"""A neck whose pyramid P solves P = G(P + B), after Wang et al. (2020). Exports include its source."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nasmith.models.layers import Neck, build_conv3x3, build_projection, downsample_max
from nasmith.models.necks.fixed_point import SOLVERS, Solution

INITIAL_GAIN = 0.3
"""The initial scale of G's output for inputs of unit scale. It makes G a contraction."""


def build_group_norm(width: int) -> nn.GroupNorm:
    """Return a group norm for `width` channels. A batch norm would change G during a solve."""
    return nn.GroupNorm(math.gcd(8, width) if width >= 16 else 1, width)


class ResidualBlock(nn.Module):
    def __init__(self, width: int, separable: bool):
        super().__init__()
        first, second = ((build_conv3x3(width, width, separable), build_group_norm(width)) for _ in range(2))
        self.branch = nn.Sequential(*first, nn.ReLU(), *second)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x + self.branch(x))


class PyramidTransform(nn.Module):
    """The function G: a residual block per level (a ReLU unless `blocks`), then a sum over linked levels.

    `links` lists the source levels of each level, counted from 0. With `dense`, each link has separate
    weights. Otherwise all levels share the three filters of a pyramid convolution.
    """

    def __init__(self, width: int, separable: bool, links: list[list[int]], dense: bool, blocks: bool):
        super().__init__()
        self.links, self.dense = links, dense
        self.blocks = nn.ModuleList(ResidualBlock(width, separable) if blocks else nn.ReLU() for _ in links)
        self.transforms = nn.ModuleDict()
        for target, sources in enumerate(links):
            for source in sources:
                if (name := self.get_link_name(source, target)) in self.transforms:
                    continue
                if source < target:
                    convs = [build_conv3x3(width, width, separable, stride=2) for _ in range(source, target)]
                elif dense:
                    convs = [nn.Sequential(nn.Conv2d(width, width, 1, bias=False))]
                else:
                    convs = [build_conv3x3(width, width, separable)]
                self.transforms[name] = nn.Sequential(*convs)
        self.norms = nn.ModuleList(build_group_norm(width) for _ in links)
        for norm in self.norms:
            nn.init.constant_(next(norm.parameters()), INITIAL_GAIN)

    def get_link_name(self, source: int, target: int) -> str:
        return f"{source}_{target}" if self.dense else ("finer", "same", "coarser")[source - target + 1]

    def forward(self, pyramid: Sequence[Tensor]) -> list[Tensor]:
        features, outputs = [block(x) for block, x in zip(self.blocks, pyramid, strict=True)], []
        for target, (sources, norm) in enumerate(zip(self.links, self.norms, strict=True)):
            terms, size = [], pyramid[target].shape[2:]
            for source in sources:
                x = self.transforms[self.get_link_name(source, target)](features[source])
                terms.append(functional.interpolate(x, size, mode="bilinear") if source > target else x)
            outputs.append(norm(sum(terms[1:], terms[0])))
        return outputs


class ImplicitNeck(Neck):
    """Solves for the pyramid with `solver`, a key of `SOLVERS`. `kwargs` go to `PyramidTransform`."""

    def __init__(
        self,
        channels: Sequence[int],
        width: int,
        separable: bool,
        solver: str,
        max_steps: int,
        tolerance: float,
        **kwargs: Any,
    ):
        super().__init__(width, len(kwargs["links"]), separable)
        self.solver, self.max_steps, self.tolerance = solver, max_steps, tolerance
        self.projections = nn.ModuleList(build_projection(in_channels, width) for in_channels in channels)
        self.mixer = PyramidTransform(width, separable, **kwargs)
        self.on_solve: Callable[[Solution], None] | None = None

    def iterate_pyramids(self, features: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        inputs = [project(x) for project, x in zip(self.projections, features, strict=True)]
        while len(inputs) < self.level_count:
            inputs.append(downsample_max(inputs[-1], 1))
        shapes = [(*x.shape[2:], self.out_channels) for x in inputs]
        dtype = torch.promote_types(inputs[0].dtype, torch.float32)  # bfloat16 is too coarse for a solver

        def unflatten_pyramid(z: Tensor) -> list[Tensor]:
            parts = z.to(inputs[0].dtype).split([math.prod(shape) for shape in shapes], 1)
            return [x.unflatten(1, shape).permute(0, 3, 1, 2) for x, shape in zip(parts, shapes, strict=True)]

        def apply_transform(z: Tensor) -> Tensor:
            pyramid = self.mixer([b + p for b, p in zip(inputs, unflatten_pyramid(z), strict=True)])
            return torch.cat([x.permute(0, 2, 3, 1).flatten(1) for x in pyramid], 1).to(dtype)

        zeros = inputs[0].new_zeros(inputs[0].shape[0], sum(map(math.prod, shapes)), dtype=dtype)
        solution = SOLVERS[self.solver](apply_transform, zeros, self.max_steps, self.tolerance)
        if self.on_solve:
            self.on_solve(solution)
        yield unflatten_pyramid(solution.value)
