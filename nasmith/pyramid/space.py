"""The base class of neck search spaces, which adds the backbone, the heads and the baselines."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from pydantic import Field, model_validator

from nasmith import plugins
from nasmith.config import Config
from nasmith.errors import SpecError
from nasmith.models.graph import Graph
from nasmith.models.pretrained import ModelName, get_pretrained_config
from nasmith.pyramid import defaults
from nasmith.pyramid.backbone_spec import BackboneSpec
from nasmith.pyramid.compound_scaling import ModelScale, compute_size_factor
from nasmith.pyramid.model_spec import PyramidModelSpec
from nasmith.pyramid.neck_specs import NeckSpec, StackedNeckSpec
from nasmith.pyramid.source import generate_neck_source, generate_network_source
from nasmith.schemas.cost import Cost
from nasmith.schemas.data import AnchorRatios, AnchorScale, BoxFit, Input, InputSize, Problem
from nasmith.schemas.job_spec import JobSpec, Proxy, Recipe
from nasmith.schemas.worker import PreparationResult
from nasmith.space import ArchitectureDescription, BackboneSplit, Design, Encoding, Space, compute_digest
from nasmith.tasks.criterion import Criterion, CriterionContext
from nasmith.tasks.defaults import TrainingDefaults
from nasmith.tasks.head import Head

if TYPE_CHECKING:
    from torch import nn

FIRST_LEVEL = 3
"""The finest pyramid level in encodings and graphs. A single-level head shifts the pyramid down by one."""
DEFAULTS = {"backbone": "resnet18.a1_in1k", "width": 256, "stacks": 7, "head_depth": 4, "levels": 5}
LITE_DEFAULTS = DEFAULTS | {"backbone": "mobilenetv2_100.ra_in1k", "width": 48, "stacks": 3, "levels": 4}
SCALE_SETTINGS = "width", "stacks", "head_depth"
SINGLE_LEVEL_SCALES = [(32, 1, 1), (48, 1, 1), (48, 2, 2), (64, 2, 2), (64, 3, 2), (96, 3, 3), (128, 3, 4)]
MULTI_LEVEL_SCALES = [(32, 1, 1), (48, 1, 1), (64, 1, 1), (64, 1, 2), (80, 1, 2), (96, 1, 3), (128, 2, 4)]
"""In short training, a detector gains more from width than from stacks."""
LARGE_SCALES = [(256, 3, 4), (256, 7, 4)]
"""The scales that follow either of the two lists above."""
LITE_SCALES = [(32, 1, 1), (48, 1, 1), (48, 2, 2), (48, 3, 4), (64, 7, 4)]


class NeckConfig(Config):
    backbone: ModelName | None = Field(None, description="A timm model. The default depends on the space.")
    pretrained: bool = True
    weights: str | None = Field(None, min_length=1, max_length=4096, description="A backbone weights file.")
    backbone_layers: int | None = Field(
        None, ge=1, le=16, description="The maximum number of layers per stage of an FBNetV3 or MobileNetV3."
    )
    size: InputSize | None = Field(
        None, description="A published network's input size: the default `data.size`."
    )
    resolution: float | None = Field(
        None, ge=0.1, le=1, description="The input size as a fraction of the data's. Default: by time budget."
    )
    width: int | None = Field(None, ge=4, le=1024, description="The channel count of the neck and the heads.")
    stacks: int | None = Field(None, ge=1, le=16)
    head: str | None = Field(None, max_length=100, description="An installed head. Default: by task.")
    head_depth: int | None = Field(None, ge=0, le=8)
    levels: int | None = Field(None, ge=4, le=6, description="Pyramid levels. Default: 5, or 4 with `lite`.")
    phi: float = Field(0, ge=-2, le=10, description="The compound scaling coefficient of EfficientDet.")
    lite: bool = Field(False, description="Depthwise-separable convolutions, and smaller defaults.")
    anytime: bool = Field(False, description="Heads after every stack, so that inference can exit early.")
    dropblock: float = Field(0, ge=0, le=0.5, description="The DropBlock probability in the neck.")
    anchor_scale: AnchorScale | None = Field(None, description="Default: fitted to the data.")
    anchor_ratios: AnchorRatios | None = Field(None, description="Default: fitted to the data.")

    @model_validator(mode="after")
    def _validate_weights(self) -> NeckConfig:
        if self.weights and not self.pretrained:
            raise ValueError("`weights` requires `pretrained: true`")
        return self

    def get_scale(self) -> ModelScale:
        """Return the backbone, width, stack count and head depth after compound scaling by `phi`."""
        return ModelScale(*(getattr(self, name) for name in ModelScale._fields)).apply_scaling(self.phi)


NeckConfigT = TypeVar("NeckConfigT", bound=NeckConfig)


class NeckSpace(Space[NeckConfigT]):
    """Subclasses implement `sample` and `graph`: one stack, with an input and output per item of `levels`."""

    default_problem = Problem(91, (640, 640), "detection")
    other_tasks: ClassVar[tuple[str, ...]] = ("segmentation",)
    file_settings = ("weights",)

    def __init__(self, config: NeckConfigT, problem: Problem) -> None:
        unset = {k: v for k, v in self.get_default_settings(config).items() if getattr(config, k) is None}
        super().__init__(config.model_copy(update=unset), problem)
        self.pretrained = config.pretrained
        self._head_class: type[Head] = plugins.load_class("head", config.head or self.task.default_head)
        self._multi_level = self._head_class.multi_level
        self.levels = range(FIRST_LEVEL, FIRST_LEVEL + (self.config.levels or 0))

    def get_default_settings(self, config: NeckConfigT) -> Mapping[str, Any]:
        """Return the defaults for the settings that are None in `config`."""
        return LITE_DEFAULTS if config.lite else DEFAULTS

    @abstractmethod
    def graph(self, encoding: Encoding) -> Graph: ...

    def get_neck_spec(self, encoding: Encoding) -> NeckSpec:
        return StackedNeckSpec(self.graph(encoding), self.config.dropblock)

    def get_settings(self, encoding: Encoding) -> NeckConfig:
        """Return the space's config, updated with any settings that `encoding` determines."""
        return self.config

    def list_backbone_specs(self) -> list[BackboneSpec]:
        """Return every backbone that the space's networks can have, starting with the default."""
        return [self.get_backbone_spec(self.config)]

    def get_backbone_spec(self, settings: NeckConfig) -> BackboneSpec:
        height, width = self.problem.size
        if (resolution := settings.resolution or 1) != 1:
            height, width = (min(n, 16 * max(2, round(n * resolution / 16))) for n in (height, width))
        name, first_level = settings.get_scale().backbone, FIRST_LEVEL - (not self._multi_level)
        return BackboneSpec(name, (height, width), first_level, settings.backbone_layers)

    def get_model_spec(self, encoding: Encoding) -> PyramidModelSpec:
        settings, box_fit = self.get_settings(encoding), self.problem.box_fit or BoxFit()
        anchor_settings = {"anchor_scale": max(2, box_fit.anchor_scale * (settings.resolution or 1))}
        anchor_settings |= settings.model_dump(include={"anchor_scale", "anchor_ratios"}, exclude_none=True)
        box_fit = box_fit.model_copy(update=anchor_settings)
        backbone, scale = self.get_backbone_spec(settings), settings.get_scale()
        head_level_count = len(self.levels) if self._multi_level else 1
        head = self._head_class(self.problem.classes, backbone.size, head_level_count, box_fit)
        neck = self.get_neck_spec(encoding)
        stack_count = scale.stacks if isinstance(neck, StackedNeckSpec) else 1
        dimensions = len(self.levels), scale.width, stack_count, scale.head_depth
        return PyramidModelSpec(backbone, neck, head, *dimensions, settings.lite, settings.anytime)

    def key(self, encoding: Encoding) -> str:
        """Hash the graph. With one stack and a single-level head, only that level's subgraph counts."""
        graph = self.graph(encoding)
        if not self._multi_level and self.get_model_spec(encoding).stack_count == 1:
            graph = graph._replace(outputs=graph.outputs[:1]).prune()
        return compute_digest(repr(graph.canonicalize()))

    def cost(self, encoding: Encoding) -> Cost:
        return self.get_model_spec(encoding).compute_cost()

    def build(self, encoding: Encoding) -> Any:
        return self.get_model_spec(encoding).build_network()

    def get_data_defaults(self) -> dict[str, Any]:
        return {"size": self.config.size, "size_factor": compute_size_factor(self.config.phi)}

    def get_input_spec(self, encoding: Encoding) -> Input:
        backbone = self.get_backbone_spec(self.get_settings(encoding))
        if not self.pretrained:
            return Input(backbone.size)
        pretrained_config = get_pretrained_config(backbone.name, "space.backbone")
        return Input(backbone.size, pretrained_config.mean, pretrained_config.std)

    def initialize(self, network: Any, encoding: Encoding) -> None:
        if self.pretrained:
            network.backbone.load_state_dict(self.load_weights(self.get_model_spec(encoding).backbone))

    def prefetch_weights(self) -> None:
        for backbone in {backbone.name: backbone for backbone in self.list_backbone_specs()}.values():
            self.load_weights(backbone)

    def load_weights(self, backbone: BackboneSpec) -> Mapping[str, Any]:
        """Return the pretrained state dict of `backbone`."""
        from nasmith.pyramid.backbone_weights import load_backbone_weights

        return load_backbone_weights(backbone, self.config.weights)

    def freeze(self, network: Any, encoding: Encoding, recipe: Recipe) -> None:
        from nasmith.pyramid.backbone_weights import freeze_backbone

        if self.pretrained:
            freeze_all = recipe.backbone == "frozen"
            freeze_backbone(network.backbone, self.get_input_spec(encoding).size, freeze_all=freeze_all)

    def split_backbone(self, encoding: Encoding) -> BackboneSplit:
        from nasmith.models.pyramid_network import Backbone
        from nasmith.pyramid.backbone_weights import freeze_backbone

        spec = self.get_model_spec(encoding)

        def build_backbone() -> nn.Module:
            (backbone := Backbone(*spec.backbone)).load_state_dict(self.load_weights(spec.backbone))
            freeze_backbone(backbone, spec.backbone.size, freeze_all=True)
            return backbone

        return BackboneSplit(spec.backbone, spec.backbone.value_count, build_backbone, spec.build_top)

    def create_criterion(self, encoding: Encoding, context: CriterionContext) -> Criterion:
        return self.get_model_spec(encoding).head.create_criterion(context)

    def get_training_defaults(self) -> TrainingDefaults:
        return self.task.pyramid_defaults

    def resolve_defaults(self, spec: JobSpec, prepared: PreparationResult, seconds: float | None) -> JobSpec:
        if (head_task := self._head_class.task) != self.task.name:
            raise SpecError(f"space.head: {self.config.head} is for {head_task}, not for {self.task.name}")
        # The inherited `split_backbone` would bypass an overridden `build` or `initialize`.
        is_overridden = (type(self).build, type(self).initialize) != (NeckSpace.build, NeckSpace.initialize)
        cacheable = not is_overridden or type(self).split_backbone is not NeckSpace.split_backbone
        backbone, *other_backbones = self.list_backbone_specs()
        max_work = math.inf
        if seconds and self.pretrained and not spec.final.epochs:
            max_work = seconds * prepared.hardware.work_per_second / defaults.MIN_SAMPLE_COUNT
        spec = defaults.resolve_backbone_modes(spec, backbone, max_work, self.pretrained, cacheable)
        if self.config.resolution or self.config.phi or other_backbones or (spec.data and spec.data.size):
            return spec
        return defaults.resolve_resolution(spec, backbone, max_work)

    def resolve_proxy(
        self, proxy: Proxy, prepared: PreparationResult, sample_count: int, seconds: float | None
    ) -> Proxy:
        if proxy.backbone != "cached":
            return proxy
        backbones = self.list_backbone_specs()
        return defaults.resolve_cached_subset(proxy, backbones, prepared, sample_count, seconds)

    def get_affordable_work(self, spec: JobSpec, total_work: float, sample_count: int) -> float:
        backbone_work = self.list_backbone_specs()[0].cost.work
        return defaults.compute_affordable_work(spec, backbone_work, total_work, sample_count)

    def get_training_work(self, encoding: Encoding, recipe: Recipe) -> int:
        spec = self.get_model_spec(encoding)
        return spec.compute_cost().work - spec.backbone.cost.work * (recipe.backbone == "cached")

    def describe_architecture(self, encoding: Encoding) -> ArchitectureDescription:
        settings = self.get_settings(encoding)
        scale_settings = {name: getattr(settings, name) for name in ModelScale._fields}
        level_offset = self.get_backbone_spec(settings).first_level - FIRST_LEVEL
        return ArchitectureDescription("pyramid", scale_settings, level_offset)

    def source(self, encoding: Encoding) -> str:
        return generate_network_source(self.get_model_spec(encoding))

    def get_exit_costs(self, encoding: Encoding) -> dict[int, Cost]:
        spec = self.get_model_spec(encoding)
        exits = range(1, spec.stack_count + 1) if spec.anytime else ()
        return {count: spec._replace(stack_count=count, anytime=False).compute_cost() for count in exits}

    def wrap_for_onnx(self, network: Any, encoding: Encoding, stacks: int | None = None) -> nn.Module:
        from nasmith.models.onnx_wrapper import InferenceWrapper

        return InferenceWrapper(network, stacks)

    def create_extra_files(self, network: Any, encoding: Encoding) -> Mapping[str, str | bytes]:
        """Return the standalone neck's files, if it outputs the full pyramid that torchvision expects."""
        from nasmith.utils.tensors import serialize_tensors

        if not self._multi_level:
            return {}
        source = generate_neck_source(self.get_model_spec(encoding))
        return {"neck.py": source, "neck.safetensors": serialize_tensors(network.top.neck.state_dict())}

    def baselines(self) -> Mapping[str, Sequence[Design]]:
        """Return published necks with the same backbone and heads.

        FPN and PANet have one stack, as published, because they score lower when stacked.
        """
        shared = self.get_shared_settings()
        single_stack = shared if self.config.anytime else {**shared, "stacks": 1}
        # PANet is the stronger detector, but its bottom-up path does not affect the finest level.
        names = ("panet", "fpn") if self._multi_level else ("fpn",)
        necks = dict.fromkeys(names, ("handmade_neck", single_stack))
        necks |= {"nas-fpn": ("nas_fpn", shared)} if len(self.levels) == 5 and not self.config.lite else {}
        return {
            name: [Design(space, {**settings, "width": width}, name) for width in range(8, 513, 2)]
            for name, (space, settings) in necks.items()
        }

    def get_shared_settings(self) -> dict[str, Any]:
        """Return the settings that every neck space accepts."""
        return self.config.model_dump(mode="json", include=set(NeckConfig.model_fields))

    def scales(self) -> list[dict[str, int]]:
        scales = (MULTI_LEVEL_SCALES if self._multi_level else SINGLE_LEVEL_SCALES) + LARGE_SCALES
        scales = LITE_SCALES if self.config.lite else scales
        return [dict(zip(SCALE_SETTINGS, scale, strict=True)) for scale in scales]

    def proxy_settings(self) -> dict[str, Any]:
        """Return a narrower and shallower network's settings.

        A single-level head keeps the stack count, which determines the nodes that it depends on.
        """
        width, stacks, head_depth = (getattr(self.config, name) for name in SCALE_SETTINGS)
        stacks = max(1, stacks // 2) if self._multi_level else stacks
        scale = {"width": min(width, max(32, width // 3)), "stacks": stacks, "head_depth": min(head_depth, 1)}
        return {**scale, "anytime": False, "dropblock": 0}
