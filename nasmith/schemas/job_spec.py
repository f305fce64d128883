"""A job's settings, as the user writes them. A resolved job has the same fields, with every default set."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from nasmith.config import Config
from nasmith.schemas.cost import Limits
from nasmith.schemas.data import DataSpec
from nasmith.schemas.fields import Count, NonNegativeInt64, Seconds, ShortString
from nasmith.schemas.presets import PRESETS

AUTO = "auto"
"""The placeholder name of a space or an agent that is selected when the job is resolved."""
Metric = Literal["accuracy", "balanced_accuracy", "ap", "ap50", "miou"]


class Plugin(Config, extra="allow"):
    """A space or an agent. Every key other than `name` is a setting of that plug-in."""

    name: ShortString

    @model_validator(mode="before")
    @classmethod
    def _expand_name(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str) else value

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    def with_config(self, config: Config) -> "Plugin":
        """Return a `Plugin` with the same name and the fields of `config` as its settings."""
        return Plugin.model_validate({"name": self.name, **config.model_dump(mode="json")})


class Budget(Config):
    """The job ends when either budget is exhausted. If neither is set, `time` is 15 minutes."""

    trials: Count | None = None
    """The number of distinct architectures to evaluate."""
    time: Seconds | None = None
    """The duration of the whole job, in seconds or as a string such as `1h30m`."""


class Augment(Config):
    """The random augmentation of training images."""

    flip: bool | None = None
    """Whether to flip half the images horizontally. It defaults to true unless flips change the labels."""
    shift: float | None = Field(None, ge=0, le=0.5)
    """The maximum translation, as a fraction of the image size."""
    zoom: float | None = Field(None, ge=0, le=3)
    """The maximum relative change in scale."""
    crop: float | None = Field(None, ge=0, le=0.99)
    """The largest fraction of the image's area that a random resized crop removes."""
    cutout: float = Field(0.0, ge=0, le=1)
    """The size of the square that is erased, as a fraction of the image size."""


class Recipe(Config):
    """The hyperparameters of a training run."""

    images: Count | None = None
    """The number of training images to use. The default depends on the data and the budget."""
    epochs: float | None = Field(None, gt=0, le=100_000)
    """The number of epochs. The default depends on the data and the budget."""
    val_images: Count | None = None
    """The number of validation images to score. The default depends on the data."""
    batch_size: int | None = Field(None, ge=2, le=8192)
    """The number of images per step. The default depends on the task and the hardware."""
    optimizer: Literal["muon", "adamw", "sgd"] | None = None
    """The optimizer. The default is `muon`, or `adamw` for fine-tuning."""
    lr: float | None = Field(None, gt=0)
    """The peak learning rate. The default depends on the optimizer."""
    muon_factor: float = Field(3.0, gt=0)
    """Muon's learning rate, as a multiple of `lr`."""
    weight_decay: float = Field(0.02, ge=0)
    schedule: Literal["one_cycle", "steps"] = "one_cycle"
    """The learning rate schedule."""
    step_epochs: float = Field(5, gt=0)
    """The number of epochs between learning rate decays, if `schedule` is `steps`."""
    step_factor: float = Field(0.2, gt=0, le=1)
    """The factor on the learning rate at each decay, if `schedule` is `steps`."""
    warm_up_steps: int = Field(0, ge=0)
    """The number of steps over which the learning rate rises to `lr`, if `schedule` is `steps`."""
    restarts: int = Field(0, ge=0, le=10)
    """The maximum number of restarts, each at 0.4 times the learning rate, if epoch 1 ends below chance."""
    label_smoothing: float = Field(0.0, ge=0, lt=1)
    augment: Augment = Augment()
    precision: Literal["auto", "float32"] = "auto"
    """The arithmetic precision. `auto` uses bfloat16 if the hardware supports it."""
    backbone: Literal["cached", "frozen", "trained"] | None = None
    """Whether the backbone of a neck space is trained, frozen, or frozen with its feature maps cached."""
    backbone_factor: float = Field(0.02, gt=0)
    """The learning rate of a pretrained backbone, as a multiple of `lr`."""
    freeze: float | None = Field(None, ge=0, lt=1)
    """In the `backbone` space, the fraction of the multiply-adds, counted from the input, that is frozen.
    Above 0, all pretrained batch norm statistics are frozen too."""


class Proxy(Recipe):
    """The short training run that scores a trial."""

    method: Literal["train", "probe"] | None = None
    """`probe` fits only a linear classifier to frozen features. It is the default for photographs."""
    space: dict[str, Any] | None = None
    """The space settings that are overridden to make the proxy network smaller."""
    cache_gb: float = Field(4, gt=0, le=100_000)
    """The maximum size of a backbone's cached feature maps on each node, in gigabytes."""


class Halving(Config):
    """Successive halving: the best trials of each level continue training at the next level."""

    levels: int = Field(3, ge=1, le=8)
    """The number of levels. A value of 1 disables promotion."""
    factor: int = Field(4, ge=2, le=16)
    """One in `factor` trials is promoted, and is trained at `factor` times the cost."""


class Final(Recipe):
    """The full training of the winner and its baselines. A boolean is shorthand for `enabled`."""

    enabled: bool = True
    baselines: Literal["none", "one", "all"] | None = None
    """The baselines to train. After a search, the default is `one`."""
    time: Seconds | None = None
    """The time reserved for final training. The default is 45% to 87% of the time budget."""
    slice: Seconds = 60
    """The time between checkpoints. After each checkpoint, the worker can switch to another job."""
    label_smoothing: float = Field(0.1, ge=0, lt=1)
    backbone: Literal["frozen", "trained"] | None = None
    """Whether the backbone of a neck space is trained or frozen. The default depends on the time."""

    @model_validator(mode="before")
    @classmethod
    def _expand_boolean(cls, value: object) -> object:
        return {"enabled": value} if isinstance(value, bool) else value


class Reward(Config):
    """The reward is `scale * metric - macs_weight * log2(macs / 1e9) - density_weight * log2(density)`."""

    metric: Metric | None = None
    """The validation metric. The default depends on the task and the class balance."""
    scale: float = Field(1, gt=0)
    macs_weight: float | None = None
    """The weight of the cost penalty. The default is 0."""
    density_weight: float = 0


class JobSpec(Config):
    name: str | None = Field(None, min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")
    preset: Literal["blockqnn", "nas_fpn"] | None = None
    """A paper's settings, which the job's other settings override."""
    trainer: Literal["nasmith", "external"] = "nasmith"
    """With `external`, the client trains each trial through the ask and tell routes."""
    data: DataSpec | None = None
    space: Plugin = Plugin(name=AUTO)
    """The search space. `auto` selects `nas_fpn`, `backbone` or `stages`, depending on the data."""
    agent: Plugin = Plugin(name=AUTO)
    """The search algorithm. `auto` selects `surrogate`, or `supernet` for the `fbnetv5` space."""
    budget: Budget = Budget()
    limits: Limits = Limits()
    proxy: Proxy = Proxy()
    halving: Halving = Halving()
    final: Final = Final()
    max_work: Count | None = None
    """The maximum training cost per image of a proposed network. The default depends on the budget."""
    reward: Reward = Reward()
    train: Any = None
    """An encoding or an architecture name to train fully, without a search."""
    queue: tuple[Any, ...] = Field((), max_length=1000)
    """Encodings or architecture names to evaluate before the agent's proposals."""
    warm_start: ShortString | None = None
    """The id of an earlier job whose results initialize the agent."""
    gpu: bool = False
    """Whether the job waits for GPU workers instead of training on a CPU."""
    seed: NonNegativeInt64 = 0

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, value: object) -> object:
        if isinstance(value, dict) and value.get("preset") in list(PRESETS):
            return PRESETS[value["preset"]](value)
        return value

    @field_validator("space", "agent", mode="before")
    @classmethod
    def _add_default_name(cls, value: object) -> object:
        return {"name": AUTO, **value} if isinstance(value, dict) else value

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.external and self.data:
            raise ValueError("a job with `trainer: external` takes no `data`")
        if not self.external and not self.data:
            raise ValueError("`data` is missing (only a job with `trainer: external` has none)")
        conflicts_with_train = self.external or self.queue or self.warm_start or not self.final.enabled
        if self.train is not None and conflicts_with_train:
            raise ValueError("`train` excludes `trainer: external`, `queue`, `warm_start` and `final: false`")
        return self

    @property
    def supernet(self) -> bool:
        return self.agent.name == "supernet"

    @property
    def external(self) -> bool:
        return self.trainer == "external"
