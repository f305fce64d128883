"""EfficientDet (Tan et al., CVPR 2020), with its manually chosen settings as decisions."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import Field

from nasmith.config import Config
from nasmith.models.graph import Graph, GraphBuilder
from nasmith.models.pretrained import ModelName
from nasmith.pyramid.backbone_spec import BackboneSpec
from nasmith.pyramid.compound_scaling import EFFICIENTNETS, ModelScale, compute_size_factor
from nasmith.pyramid.neck_specs import StackedNeckSpec
from nasmith.pyramid.space import NeckConfig, NeckSpace
from nasmith.space import Choice, Chooser, Decision, Design, Encoding, compute_digest

FusionMode = Literal["fast", "softmax", "unbounded", "sum"]
D0 = ModelScale(EFFICIENTNETS[0], 64, 3, 3)
_PUBLISHED_SCALES = {
    # Input size, EfficientNet index, width, stacks and head depth. They deviate from the paper's formula.
    "d0": (512, 0, 64, 3, 3),
    "d1": (640, 1, 88, 4, 3),
    "d2": (768, 2, 112, 5, 3),
    "d3": (896, 3, 160, 6, 4),
    "d4": (1024, 4, 224, 7, 4),
    "d5": (1280, 5, 288, 7, 4),
    "d6": (1280, 6, 384, 8, 5),
    "d7": (1536, 6, 384, 8, 5),
    "d7x": (1536, 7, 384, 8, 5),
}
_PUBLISHED_SETTINGS = {"bifpn": {**D0._asdict(), "fusion": "fast", "resolution": 1}} | {
    f"efficientdet-{name}": {
        **ModelScale(EFFICIENTNETS[index], *scale)._asdict(),
        "fusion": "sum" if index >= 6 else "fast",
        "resolution": 1,
        "size": size,
        "levels": 6 if name == "d7x" else 5,
    }
    for name, (size, index, *scale) in _PUBLISHED_SCALES.items()
}
_DEFAULT_BACKBONES = D0.backbone, "mobilenetv3_large_100.ra_in1k", "resnet18.a1_in1k"


def _create_field(*default_options: Any) -> Any:
    return Field(default_options, min_length=1, max_length=16)


class BiFpnOptions(Config):
    """The values that the search chooses from for each setting that is not set."""

    backbone: tuple[ModelName, ...] = _create_field(*_DEFAULT_BACKBONES)
    resolution: tuple[Annotated[float, Field(ge=0.1, le=1)], ...] = _create_field(1, 0.75, 0.5)
    width: tuple[Annotated[int, Field(ge=4, le=1024)], ...] = _create_field(32, 48, 64, 88, 112, 160)
    stacks: tuple[Annotated[int, Field(ge=1, le=16)], ...] = _create_field(1, 2, 3, 4, 6)
    head_depth: tuple[Annotated[int, Field(ge=0, le=8)], ...] = _create_field(1, 2, 3, 4)
    fusion: tuple[FusionMode, ...] = _create_field(*get_args(FusionMode))


class BiFpnConfig(NeckConfig):
    lite: bool = Field(True, description="Depthwise-separable convolutions.")
    fusion: FusionMode | None = None
    options: BiFpnOptions = BiFpnOptions()


class BiFpnSpace(NeckSpace[BiFpnConfig]):
    """BiFPN necks with their backbone, input size, width, depth, heads, fusion and edges."""

    config_type = BiFpnConfig
    named_settings: ClassVar[Mapping[str, Mapping[str, Any]]] = _PUBLISHED_SETTINGS
    named: ClassVar[Mapping[str, Encoding]] = {
        name: {key: row[key] for key in BiFpnOptions.model_fields} for name, row in named_settings.items()
    }

    def get_default_settings(self, config: BiFpnConfig) -> Mapping[str, Any]:
        """Fix the backbone if `config.weights` is set, because a file holds only one backbone's weights."""
        return {"levels": 5, "backbone": config.options.backbone[0] if config.weights else None}

    def _get_searched_options(self) -> dict[str, tuple[Any, ...]]:
        """Return the options of each setting that the config does not fix."""
        return {name: options for name, options in self.config.options if getattr(self.config, name) is None}

    def sample(self, choose: Chooser) -> Encoding:
        """`down4: 2` feeds level 4 from two levels above, `up4: 1` from the level below, and 0 is no edge."""
        encoding: dict[str, Any] = {}

        def add_decision(name: str, options: Sequence[Choice]) -> None:
            encoding[name] = choose(Decision(name, tuple(dict.fromkeys(options))))

        for name, options in self._get_searched_options().items():
            add_decision(name, options)
        min_level, max_level = self.levels[0], self.levels[-1]
        for level in reversed(self.levels[:-1]):
            add_decision(f"down{level}", range(level == min_level, min(2, max_level - level) + 1))
        for level in self.levels[1:]:
            add_decision(f"up{level}", range(min(2, level - min_level) + 1))
            if encoding.get(f"down{level}"):
                add_decision(f"skip{level}", (0, 1))
        return encoding

    def choices(self, encoding: Encoding) -> dict[str, Choice]:
        """Default the edges that `encoding` omits to the paper's, and drop the settings that are fixed."""
        fixed = BiFpnOptions.model_fields.keys() - self._get_searched_options().keys()
        choices = {name: value for name, value in super().choices(encoding).items() if name not in fixed}
        edges = [f"down{level}" for level in self.levels[:-1]] + [f"up{level}" for level in self.levels[1:]]
        edges += [f"skip{level}" for level in self.levels[1:-1] if choices.get(f"down{level}", 1)]
        return {**dict.fromkeys(edges, 1), **choices}

    def graph(self, encoding: Encoding) -> Graph:
        builder = GraphBuilder(self.levels)
        nodes = {level: index for index, level in enumerate(self.levels)}
        for level in reversed(self.levels[:-1]):
            if distance := encoding[f"down{level}"]:
                upsampled = builder.resize(nodes[level + distance], level + distance, level)
                nodes[level] = builder.conv(builder.add([nodes[level], upsampled]), 3)
        for input_node, level in enumerate(self.levels[1:], 1):
            terms = [nodes[level], *[input_node] * encoding.get(f"skip{level}", 0)]
            if distance := encoding[f"up{level}"]:
                terms.append(builder.resize(nodes[level - distance], level - distance, level))
            nodes[level] = builder.conv(builder.add(terms), 3)
        return builder.finish(*nodes.values())

    def get_settings(self, encoding: Encoding) -> BiFpnConfig:
        return self.config.model_copy(update={name: encoding[name] for name in self._get_searched_options()})

    def get_neck_spec(self, encoding: Encoding) -> StackedNeckSpec:
        fusion = self.get_settings(encoding).fusion or "sum"
        return StackedNeckSpec(self.graph(encoding), self.config.dropblock, fusion, efficientdet=True)

    def key(self, encoding: Encoding) -> str:
        searched_values = [encoding[name] for name in self._get_searched_options()]
        return compute_digest(repr((super().key(encoding), searched_values)))

    def list_backbone_specs(self) -> list[BackboneSpec]:
        options = self._get_searched_options()
        config = self.config.model_copy(update={name: values[0] for name, values in options.items()})
        pairs = product(*(options.get(name, [getattr(config, name)]) for name in ("backbone", "resolution")))
        configs = (config.model_copy(update={"backbone": name, "resolution": r}) for name, r in pairs)
        return list(dict.fromkeys(map(self.get_backbone_spec, configs)))

    def baselines(self) -> Mapping[str, Sequence[Design]]:
        """Return EfficientDet, compound-scaled except for its backbone, followed by the other necks."""
        shared, designs = self.get_shared_settings(), []
        for phi in (quarters / 4 for quarters in range(-8, 33)):
            scale = D0.apply_scaling(phi)._replace(backbone=shared["backbone"])._asdict()
            resolution = self.config.resolution or min(1, compute_size_factor(phi))
            settings = {**shared, **scale, "phi": 0, "resolution": resolution, "fusion": "fast"}
            designs.append(Design("bifpn", settings, "bifpn"))
        return {"efficientdet": designs, **super().baselines()}

    def get_shared_settings(self) -> dict[str, Any]:
        fixed = {name: value for name, value in super().get_shared_settings().items() if value is not None}
        return {**D0._asdict(), "backbone": self.config.options.backbone[0], **fixed}

    def starts(self) -> list[Encoding]:
        """Return the paper's edges, with the options that are nearest to D0's settings."""
        d0, encoding = self.named["bifpn"], {}
        for name, options in self._get_searched_options().items():
            is_numeric = not isinstance(d0[name], str)
            encoding[name] = min(options, key=lambda o: abs(o - d0[name]) if is_numeric else o != d0[name])
        return [self.parse(encoding)]

    def scales(self) -> list[dict[str, int]]:
        return []

    def proxy_settings(self) -> dict[str, Any]:
        """Return no settings, because the network's size is part of the search."""
        return {}
