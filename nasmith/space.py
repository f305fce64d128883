"""The interface of a search space: a sequence of decisions whose choices determine an encoding."""

from __future__ import annotations

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

from nasmith import plugins
from nasmith.config import Config
from nasmith.errors import SpecError
from nasmith.models.graph import Graph
from nasmith.schemas.cost import Cost
from nasmith.schemas.data import Input, Problem
from nasmith.schemas.job_spec import AUTO, JobSpec, Proxy, Recipe
from nasmith.schemas.worker import PreparationResult
from nasmith.tasks.criterion import Criterion, CriterionContext
from nasmith.tasks.defaults import FINE_TUNING, FROM_SCRATCH, TrainingDefaults
from nasmith.tasks.registry import TASKS

if TYPE_CHECKING:
    from torch import nn

Choice = str | int | float | bool | None
Encoding = Any
"""An architecture as plain JSON data, in a format that its space defines. It must not be modified."""


class Decision(NamedTuple):
    name: str
    """Unique within an architecture, and with the same meaning in all architectures of the space."""
    options: tuple[Choice, ...]
    """The valid choices, given all earlier choices. Never empty."""
    step: int | None = None
    """Consecutive decisions with equal steps form one action, such as a layer. None is a separate action."""


Chooser = Callable[[Decision], Any]


class Design(NamedTuple):
    """An architecture together with the name and the settings of its space."""

    space: str
    settings: Mapping[str, Any]
    encoding: Encoding


class BackboneSplit(NamedTuple):
    """A network in two parts, so that trials can share the first part's cached feature maps."""

    key: Hashable
    """Equal for equal backbones."""
    value_count: int
    """The number of values in the feature maps of one image."""
    build_backbone: Callable[[], nn.Module]
    """Returns the frozen, pretrained backbone."""
    build_top: Callable[[], nn.Module]
    """Returns the rest of the network: the module that is the full network's attribute `top`."""


class ArchitectureDescription(NamedTuple):
    """The data from which the web pages render an architecture."""

    diagram: Literal["choices", "block", "pyramid", "mask"]
    settings: Mapping[str, Any] = {}
    """The settings that are listed beside the diagram."""
    first_level: int = 0
    """For `pyramid`: the offset of the graph's levels. For `mask`: the finest path that the heads read."""
    mask: Sequence[Sequence[int]] = ()


ConfigT = TypeVar("ConfigT", bound=Config)


class Space(ABC, Generic[ConfigT]):
    """Subclasses implement `sample`. Every other method has a default.

    The master calls the methods that handle encodings and costs for every proposal, so they should be fast
    and should not import torch.
    """

    config_type: ClassVar[type[Config]] = Config
    named: ClassVar[Mapping[str, Encoding]] = {}
    """Published architectures by name. A name is accepted in place of an encoding."""
    named_settings: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """The default space settings for training or inspecting each published architecture."""
    default_problem: ClassVar[Problem] = Problem()
    """The problem that is used when there is no dataset. Its task is the space's primary task."""
    other_tasks: ClassVar[tuple[str, ...]] = ()
    file_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that are file paths, which the service restricts to its data roots."""
    supports_supernet: ClassVar[bool] = False
    """Whether the space has the methods of `nasmith.pyramid.mask_space.MaskSpace`."""

    max_fill_ratio: ClassVar[int] = 2
    """In a space with a `fill` setting, the widest network's width as a multiple of the selected scale's."""

    pretrained = False
    """Whether networks start from pretrained weights, which selects the fine-tuning defaults."""
    photo_size: ClassVar[int | None] = None
    """The default for `data.photo_size`, if the space requires one."""

    def __init__(self, config: ConfigT, problem: Problem) -> None:
        self.config = config
        self.problem = problem
        self.task = TASKS[problem.task]

    @abstractmethod
    def sample(self, choose: Chooser) -> Encoding:
        """Call `choose` with each decision in order, and return the encoding that its choices define."""

    def choices(self, encoding: Encoding) -> Mapping[str, Choice]:
        """Return the choice that `encoding` makes for each decision, by name. This inverts `sample`."""
        if not isinstance(encoding, dict):
            raise SpecError("encoding: expected an object with one choice for each decision")
        return encoding

    def graph(self, encoding: Encoding) -> Graph | None:
        """Return the computation graph of `encoding`, in any node order, or None if it has none."""
        return None

    def key(self, encoding: Encoding) -> str:
        """Return a key that is equal for encodings of the same network, so that it is trained only once."""
        graph = self.graph(encoding)
        return compute_digest(repr(graph.canonicalize()) if graph else json.dumps(encoding, sort_keys=True))

    def cost(self, encoding: Encoding) -> Cost:
        """Return the parts of the cost that are known without building. A worker profiles the real module."""
        return Cost()

    def build(self, encoding: Encoding) -> nn.Module:
        """Return the network for `encoding`, which maps normalized NCHW images to the task's outputs."""
        raise SpecError("this space does not implement `build`, so it requires `trainer: external`")

    def get_data_defaults(self) -> dict[str, Any]:
        """Return defaults for the job's `data` settings."""
        return {"photo_size": self.photo_size}

    def get_input_spec(self, encoding: Encoding) -> Input:
        """Return the size and the normalization of the images that the network for `encoding` takes."""
        return Input(self.problem.size)

    def initialize(self, network: nn.Module, encoding: Encoding) -> None:
        """Set the initial weights of `network` in place before training. By default it keeps `build`'s."""

    def freeze(self, network: nn.Module, encoding: Encoding, recipe: Recipe) -> None:
        """Freeze, in place, the parts of the initialized `network` that `recipe` must not train."""

    def split_backbone(self, encoding: Encoding) -> BackboneSplit:
        """Return the network's two parts, for a recipe with `backbone: cached`."""
        raise SpecError("proxy.backbone='cached' requires a space that implements `split_backbone`")

    def create_criterion(self, encoding: Encoding, context: CriterionContext) -> Criterion:
        """Return the loss and the metrics for the outputs of the module that `build` returns."""
        return self.task.create_criterion(context)

    def get_training_defaults(self) -> TrainingDefaults:
        return FINE_TUNING if self.pretrained else FROM_SCRATCH

    def resolve_defaults(self, spec: JobSpec, prepared: PreparationResult, seconds: float | None) -> JobSpec:
        """Return `spec` with the defaults that depend on this space. `seconds` is final training's time."""
        if spec.proxy.backbone or spec.final.backbone:
            raise SpecError("proxy.backbone and final.backbone require a space of networks with a neck")
        return spec

    def resolve_proxy(
        self, proxy: Proxy, prepared: PreparationResult, sample_count: int, seconds: float | None
    ) -> Proxy:
        """Return `proxy` for trials of `sample_count` training images, in a search of `seconds`."""
        return proxy

    def get_affordable_work(self, spec: JobSpec, total_work: float, sample_count: int) -> float:
        """Return the largest `Cost.work` at which `total_work` trains on `sample_count` images."""
        return total_work / sample_count

    def get_training_work(self, encoding: Encoding, recipe: Recipe) -> int:
        """Return the part of the network's `Cost.work` that each step of `recipe` runs."""
        return self.cost(encoding).work

    def density(self, encoding: Encoding) -> float:
        """Return the architecture's edges per node, for `reward.density_weight`."""
        raise SpecError("reward.density_weight requires a space that implements `density`")

    def describe_architecture(self, encoding: Encoding) -> ArchitectureDescription:
        return ArchitectureDescription("block" if self.graph(encoding) else "choices")

    def restrict_to_available_weights(self) -> tuple[dict[str, Any], list[str]]:
        """Return settings that omit optional networks whose weights cannot be loaded, and notes on those."""
        return {}, []

    def prefetch_weights(self) -> None:
        """Download the weights that `initialize` loads, so that a failure precedes the job's first trial."""

    def source(self, encoding: Encoding) -> str | None:
        """Return source for `model.py` that defines `Network()`, with the state dict keys of `build`."""
        return None

    def get_exit_costs(self, encoding: Encoding) -> Mapping[int, Cost]:
        """Return the cost of an anytime network by the number of stacks it runs. Each gets an ONNX file."""
        return {}

    def wrap_for_onnx(self, network: nn.Module, encoding: Encoding, stacks: int | None = None) -> nn.Module:
        """Return a module that gives the final outputs of `network`, at the exit `stacks` if it is set."""
        return network

    def create_extra_files(self, network: nn.Module, encoding: Encoding) -> Mapping[str, str | bytes]:
        """Return the content of additional export files for the trained `network`, by file name."""
        return {}

    def baselines(self) -> Mapping[str, Sequence[Design]]:
        """Return manually designed baselines by name, the primary one first, each in ascending sizes."""
        if self.task.has_spatial_labels:  # the networks below are classifiers
            return {}
        widths = range(2, 129)
        resnets = ({"family": "resnet", "width": w, "repeats": 3} for w in widths)
        return {
            "resnet": [Design("handmade", {}, encoding) for encoding in resnets],
            "mobilenet_v2": [Design("handmade", {}, {"family": "mobilenet_v2", "width": w}) for w in widths],
            "block-qnn-s": [Design("nsc", {"width": w, "repeats": 2}, "block-qnn-s") for w in range(1, 129)],
        }

    def starts(self) -> Sequence[Encoding]:
        """Return known good encodings, which the `surrogate` agent tries first."""
        return ()

    def list_start_families(self) -> Sequence[Sequence[Encoding]]:
        """Return each of `starts` in ascending sizes, of which a search tries the largest that fits."""
        return [[encoding] for encoding in self.starts()]

    @property
    def is_resizable(self) -> bool:
        """Whether each network has several input sizes, which `list_resized` gives."""
        return False

    def list_resized(self, encoding: Encoding) -> Sequence[Encoding]:
        """Return `encoding` at each input size that its weights fit, in ascending order."""
        return (encoding,)

    def scales(self) -> Sequence[Mapping[str, Any]]:
        """Return network size settings in ascending order, of which a job selects one for its budget."""
        return ()

    def proxy_settings(self) -> dict[str, Any]:
        """Return the settings that shrink this space's networks for proxy training."""
        return {}

    @property
    def is_trainable(self) -> bool:
        return type(self).build is not Space.build

    def parse(self, value: object) -> Encoding:
        """Validate `value`, an encoding or a published name, and return it in the format of `sample`."""
        if isinstance(value, str):
            if value.lower() not in self.named:
                names, other_space = ", ".join(self.named) or "none", find_space_by_architecture(value)
                hint = f" (it is in the {other_space} space)" if other_space else ""
                raise SpecError(f"unknown architecture {value!r:.60}{hint}; this space's names: {names}")
            value = self.named[value.lower()]
        unused = dict(self.choices(value))

        def choose(decision: Decision) -> Choice:
            if decision.name not in unused:
                raise SpecError(f"encoding: {decision.name} is missing")
            choice = unused.pop(decision.name)
            if choice not in decision.options:
                options = ", ".join(map(repr, decision.options))
                raise SpecError(f"encoding: {decision.name} is {choice!r:.60}, but must be one of {options}")
            return decision.options[decision.options.index(choice)]

        encoding = self.sample(choose)
        if unused:
            raise SpecError(f"encoding: unexpected {', '.join(unused):.200}")
        return encoding


def compute_digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def make_space(
    name: str, settings: Mapping[str, Any] | None = None, problem: Problem | None = None
) -> Space[Any]:
    """Create the installed space `name` with `settings`, for `problem` or else its default problem."""
    cls: type[Space[Any]] = plugins.load_class("space", name)
    return cls(cls.config_type.parse(settings or {}, "space"), problem or cls.default_problem)


def find_space_by_architecture(architecture: str) -> str | None:
    """Return the name of the installed space that has the published `architecture`, or None."""
    spaces = plugins.list_installed("space")
    return next(
        (name for name in spaces if architecture.lower() in plugins.load_class("space", name).named), None
    )


def get_architecture_settings(space: str, architecture: object, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that `architecture` implies in `space` if it is a name, updated with `values`."""
    name = architecture.lower() if isinstance(architecture, str) else None
    return {**plugins.load_class("space", space).named_settings.get(name, {}), **values}


def create_job_space(spec: JobSpec, problem: Problem | None = None, *, proxy: bool = False) -> Space[Any]:
    """Return the job's space, or with `proxy` that of its level 0 networks."""
    proxy_settings = (spec.proxy.space or {}) if proxy else {}
    name = TASKS[Problem().task].default_space if spec.space.name == AUTO else spec.space.name
    return make_space(name, {**spec.space.settings, **proxy_settings}, problem)
