"""EfficientDet's compound scaling (Tan et al., CVPR 2020), from any starting point."""

import math
from typing import NamedTuple

EFFICIENTNETS = (
    "efficientnet_b0.ra_in1k",
    "efficientnet_b1.ft_in1k",
    "efficientnet_b2.ra_in1k",
    "efficientnet_b3.ra2_in1k",
    "efficientnet_b4.ra2_in1k",
    "tf_efficientnet_b5.aa_in1k",
    "tf_efficientnet_b6.aa_in1k",
    "tf_efficientnet_b7.aa_in1k",
)


class ModelScale(NamedTuple):
    """The settings of a neck space that compound scaling changes."""

    backbone: str
    width: int
    stacks: int
    head_depth: int

    def apply_scaling(self, phi: float) -> "ModelScale":
        """Return the scale for the coefficient `phi`. The backbone changes only if it is an EfficientNet."""
        if not phi:
            return self
        rounded_phi, backbone = math.floor(phi + 0.5), self.backbone
        if backbone in EFFICIENTNETS:
            index = EFFICIENTNETS.index(backbone) + rounded_phi
            backbone = EFFICIENTNETS[min(max(0, index), len(EFFICIENTNETS) - 1)]
        width = 8 * max(1, round(self.width * 1.35**phi / 8))
        head_depth = max(0, self.head_depth + math.floor(phi / 3))
        return ModelScale(backbone, width, max(1, self.stacks + rounded_phi), head_depth)


def compute_size_factor(phi: float) -> float:
    """Return the input size at `phi` relative to that at 0. The paper's size is 512 + 128 * phi."""
    return 1 + phi / 4
