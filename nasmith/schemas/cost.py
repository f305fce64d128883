"""The cost of a network, its latency model, and the limits on it."""

import math
from typing import NamedTuple

from pydantic import Field

from nasmith.config import Config
from nasmith.schemas.fields import Count

COST_NAMES = ("params", "macs", "latency_ms")


class Cost(NamedTuple):
    """The cost of the exported network on one image. None means unknown."""

    params: int | None = None
    macs: int | None = None
    latency_ms: float | None = None
    activations: int = 0
    """The total number of values that the layers output. With `layers`, it is an input to `LatencyModel`."""
    layers: int = 0
    trivial: bool = False
    """Whether the searched part of the network has no weights."""
    family: str = ""
    """Identifies the networks of a space that use the same operators and so have the same latency fit."""

    @property
    def work(self) -> int:
        """A quantity proportional to training time, in which an activation counts as 70 multiply-adds."""
        return (self.macs or 0) + 70 * self.activations


LatencyWeights = tuple[float, float, float, float, float]


class LatencyModel(Config):
    """A linear model of latency in milliseconds, fitted to measurements on one device."""

    weights: LatencyWeights
    """The intercept, then the coefficients of multiply-adds, parameters, activations and layers."""
    family_weights: dict[str, LatencyWeights] = Field({})
    """These replace `weights` for the networks of a family, such as one timm model."""
    error: float
    """The median relative error on measured networks that were held out of the fit."""
    reference_ms: float | None = None
    """The lowest measured latency of a fixed network on this CPU. A higher measurement indicates load."""

    @staticmethod
    def get_features(cost: Cost) -> tuple[int, ...]:
        """Return the regression features of `cost`, in the order of `weights`."""
        return (1, cost.macs or 0, cost.params or 0, cost.activations, cost.layers)

    def scale_estimates(self, factor: float) -> "LatencyModel":
        """Return a model whose estimates are `factor` times those of this one."""
        weights = tuple(factor * weight for weight in self.weights)
        scaled = {name: tuple(factor * w for w in values) for name, values in self.family_weights.items()}
        return self.model_copy(update={"weights": weights, "family_weights": scaled})

    def estimate_latency(self, cost: Cost) -> Cost:
        """Return `cost` with an estimated `latency_ms`, or unchanged if its `macs` is unknown."""
        if cost.macs is None:
            return cost
        weights, features = self.family_weights.get(cost.family, self.weights), self.get_features(cost)
        return cost._replace(latency_ms=sum(w * x for w, x in zip(weights, features, strict=True)))


def add_latency_estimate(cost: Cost, model: LatencyModel | None) -> Cost:
    """Return `cost` with the latency that `model` estimates. A job without a latency limit has no model."""
    return model.estimate_latency(cost) if model else cost


class Limits(Config):
    """Upper bounds on the cost of the exported network."""

    params: Count | None = None
    """The maximum number of parameters, such as `1.5M`."""
    macs: Count | None = None
    """The maximum number of multiply-adds for one image, such as `300M`."""
    latency_ms: float | None = Field(None, gt=0)
    """The maximum latency for one image, in milliseconds."""
    device: str = Field("cpu", pattern="^(cpu|cuda)$")
    """The device on which latency is measured."""

    def get_active_limits(self) -> dict[str, float]:
        """Return the limits that are set, by the name of their `Cost` attribute."""
        return {name: limit for name in COST_NAMES if (limit := getattr(self, name)) is not None}

    def get_max_limit_ratio(self, cost: Cost) -> float:
        """Return the largest ratio of a known value in `cost` to its limit. Above 1, a limit is exceeded."""
        ratios = ((getattr(cost, name) or 0) / limit for name, limit in self.get_active_limits().items())
        return max(ratios, default=0.0)

    def describe_violations(self, cost: Cost) -> str:
        """Return a message that names each limit that `cost` exceeds, or an empty string."""
        return ", ".join(
            f"{name} is {round(value, 3):,}, over the limit of {limit:,}"
            for name, limit in self.get_active_limits().items()
            if (value := getattr(cost, name) or 0) > limit
        )


class WidthBudget(Config):
    """Bounds up to which a space widens each of its networks, so that they are compared at equal cost."""

    params: Count | None = None
    macs: Count | None = None
    work: Count | None = None
    widest: int = Field(64, ge=1, le=2048)
    """The maximum width, in channels."""
    share: float = Field(1, gt=0, le=1)
    """The fraction of the largest width within the bounds that is used. It is lower for a proxy network."""

    def get_max_limit_ratio(self, cost: Cost) -> float:
        """Return the largest ratio of a known value in `cost` to its bound."""
        pairs = (cost.params, self.params), (cost.macs, self.macs), (cost.work, self.work)
        return max(((value or 0) / bound for value, bound in pairs if bound), default=0.0)


class SearchConstraints(Limits):
    """The constraints on an agent's proposals: the user's limits, and a limit on the training cost."""

    work: int | None = None
    trivial: bool = True
    """Whether networks whose searched part has no weights may be proposed."""

    def get_max_limit_ratio(self, cost: Cost) -> float:
        return math.inf if cost.trivial and not self.trivial else super().get_max_limit_ratio(cost)

    def get_active_limits(self) -> dict[str, float]:
        return {**super().get_active_limits(), **({"work": self.work} if self.work else {})}
