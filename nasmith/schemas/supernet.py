"""The settings of `agent: supernet`."""

from typing import Literal

from pydantic import Field

from nasmith.config import Config

MAX_STEPS = 9375
"""The number of search steps in the FBNetV5 paper."""


class SupernetConfig(Config):
    algorithm: Literal["single", "shared", "importance", "reinforce"] = "reinforce"
    steps: int | None = Field(None, ge=1, le=10**8)
    """The number of training steps. The default is as many as the time budget allows."""
    warm_up: float = Field(0.4, ge=0, lt=1)
    """The fraction of the steps that train only the weights."""
    rate: float = Field(3, gt=0, le=100)
    """The learning rate of the mask logits. It is divided by the square root of their step count."""
    cost_share: float = Field(0.5, ge=0, le=1)
    """The fraction of the multiply-adds of all blocks that incurs no penalty."""
    cost_weight: float = Field(2, ge=0)
    """The penalty on the fraction above `cost_share`, in standard deviations of the loss."""
