"""A space of pretrained timm models with a choice of depth, input size, center crop and head."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache, partial
from itertools import product
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from nasmith.config import Config
from nasmith.errors import NasmithError, SpecError
from nasmith.models.pretrained import (
    ModelName,
    get_pretrained_config,
    get_size_options,
    load_pretrained_weights,
)
from nasmith.schemas.cost import Cost
from nasmith.schemas.data import Input, Problem
from nasmith.schemas.job_spec import JobSpec, Recipe
from nasmith.schemas.worker import PreparationResult
from nasmith.space import Choice, Chooser, Decision, Design, Encoding, Space
from nasmith.tasks.defaults import FINE_TUNING
from nasmith.utils.source_bundler import bundle_definitions, join_sources

if TYPE_CHECKING:
    from torch import nn

    from nasmith_spaces.backbone_cost import BackboneProfile

DEFAULT_MODELS = (
    "mobilenetv3_large_100.ra_in1k",
    "mobilenetv3_small_100.lamb_in1k",
    "mobilenetv4_conv_small.e2400_r224_in1k",
    "efficientnet_b0.ra_in1k",
    "resnet18.a1_in1k",
)
FROZEN_FRACTIONS = {15_000: 0.5, 1_000_000: 0.25}
"""The default `freeze` below each number of training samples. Early layers cost most and change least."""
WORK_RATIO = 0.45
"""The training time per unit of `Cost.work`, relative to a network that is trained from scratch.
timm's activations are counted twice but fused."""
InputSize = Annotated[int, Field(ge=32, le=1024)]


class BackboneConfig(Config):
    models: tuple[ModelName, ...] = Field(
        DEFAULT_MODELS, min_length=1, max_length=32, description="timm models. The first is the baseline."
    )
    sizes: tuple[InputSize, ...] = Field(tuple(range(64, 225, 16)), min_length=1)
    cuts: tuple[Literal[0, 1, 2], ...] = Field((0, 1, 2), min_length=1, description="Last stages to remove.")
    max_drop: int = Field(4, ge=0, le=64, description="The most blocks to remove from the end of a stage.")
    centers: tuple[Annotated[float, Field(ge=0.5, le=1)], ...] = Field(
        (1.0, 0.85), min_length=1, description="Center crops, as fractions of the image's side."
    )
    pretrained: bool = True


class BackboneSpace(Space[BackboneConfig]):
    """A pretrained timm model, complete or truncated, with an input size and a head."""

    config_type = BackboneConfig
    photo_size = 224

    def __init__(self, config: BackboneConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.pretrained = config.pretrained

    def sample(self, choose: Chooser) -> Encoding:
        model = choose(Decision("model", self.config.models))
        cut = choose(Decision("cut", self.config.cuts))
        size = choose(Decision("size", self.config.sizes))
        head = choose(Decision("head", ("linear", "wide") if cut else ("own",)))
        drop = {
            name: choose(Decision(f"drop.{name}", tuple(range(count + 1))))
            for name, count in self._list_stages(model, cut).items()
        }
        return _create_encoding(model, size, cut, head, drop, choose(Decision("center", self.config.centers)))

    def choices(self, encoding: Encoding) -> Mapping[str, Choice]:
        choices: dict[str, Any] = {"center": 1.0, **super().choices(encoding)}
        if not isinstance(drop := choices.pop("drop", {}), dict):
            raise SpecError("encoding: drop must be an object with a block count for each stage's name")
        if choices.get("model") in self.config.models and choices.get("cut") in self.config.cuts:
            drop = dict.fromkeys(self._list_stages(choices["model"], int(choices["cut"])), 0) | drop
        return choices | {f"drop.{name}": count for name, count in drop.items()}

    def _list_stages(self, model: str, cut: int) -> dict[str, int]:
        """Return how many blocks may be dropped from each stage of `model` that remains after `cut`."""
        if not self.config.max_drop:
            return {}
        stages = self._get_profile({"model": model, "cut": cut, "head": "linear" if cut else "own"}).stages
        return {name: min(count, self.config.max_drop) for name, count in stages.items()}

    def _get_profile(self, encoding: Encoding) -> BackboneProfile:
        from nasmith_spaces.backbone_cost import get_profile

        return get_profile(encoding["model"], encoding["cut"], encoding["head"], self.problem.classes)

    def get_input_spec(self, encoding: Encoding) -> Input:
        pretrained_config = get_pretrained_config(encoding["model"], "space.models")
        side = encoding["size"] + 2 * _get_margin(encoding)
        return Input((side, side), pretrained_config.mean, pretrained_config.std)

    def cost(self, encoding: Encoding) -> Cost:
        return self._get_profile(encoding).get_cost(encoding["size"], encoding.get("drop", {}))

    def build(self, encoding: Encoding) -> nn.Module:
        from nasmith_spaces.truncated_backbone import TruncatedBackbone

        arguments, options = self._get_arguments(encoding)
        return TruncatedBackbone(*arguments, **options)

    def _get_arguments(self, encoding: Encoding) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the positional and keyword arguments of `TruncatedBackbone` for `encoding`."""
        options = {"drop": encoding["drop"]} if "drop" in encoding else {}
        options |= {"margin": margin} if (margin := _get_margin(encoding)) else {}
        arguments = encoding["model"], encoding["cut"], encoding["head"], self.problem.classes
        return arguments, options | get_size_options(encoding["model"], encoding["size"])

    def initialize(self, network: Any, encoding: Encoding) -> None:
        """Load the pretrained weights and zero the new classifier.

        A random classifier's first gradients would perturb the pretrained features.
        """
        if self.pretrained:
            model = encoding["model"]
            weights = _load_weights(model, **get_size_options(model, encoding["size"]))
            network.backbone.load_state_dict(weights, strict=False)
            _zero_classifier(network.head if network.cut else network.backbone.get_classifier())

    def freeze(self, network: nn.Module, encoding: Encoding, recipe: Recipe) -> None:
        from nasmith_spaces.backbone_freezing import freeze_first_layers

        if self.pretrained and recipe.freeze:
            names = self._get_profile(encoding).list_first_layers(encoding["size"], recipe.freeze)
            freeze_first_layers(network, names, self.get_input_spec(encoding).size)

    def resolve_defaults(self, spec: JobSpec, prepared: PreparationResult, seconds: float | None) -> JobSpec:
        spec = super().resolve_defaults(spec, prepared, seconds)
        if spec.train is None:  # raises SpecError before the search if a network cannot be built
            for model, cut, size in product(self.config.models, self.config.cuts, self.config.sizes):
                self.cost(_create_encoding(model, size, cut, "linear" if cut else "own"))
        # A probe has no training settings, so a job that gives one expects its trials to train.
        is_trained = spec.proxy.epochs or spec.proxy.optimizer or spec.proxy.lr or spec.halving.levels == 1
        method = spec.proxy.method or ("probe" if self.pretrained and not is_trained else "train")
        freeze = (
            self._select_frozen_fraction(spec, prepared, seconds)
            if spec.final.freeze is None
            else spec.final.freeze
        )
        proxy_freeze = freeze if spec.proxy.freeze is None else spec.proxy.freeze
        proxy = spec.proxy.model_copy(update={"method": method, "freeze": proxy_freeze})
        return spec.model_copy(
            update={"proxy": proxy, "final": spec.final.model_copy(update={"freeze": freeze})}
        )

    def _select_frozen_fraction(
        self, spec: JobSpec, prepared: PreparationResult, seconds: float | None
    ) -> float:
        """Return the default `final.freeze`, for the useful samples that the data and `seconds` allow."""
        work = self.cost(spec.train or _create_encoding(self.config.models[0], max(self.config.sizes))).work
        epochs = spec.final.epochs or FINE_TUNING.max_epochs
        sample_count = min(
            epochs * prepared.data.splits["train"].images,
            (seconds or math.inf) * prepared.hardware.work_per_second / (WORK_RATIO * work),
        )
        fractions = (fraction for limit, fraction in FROZEN_FRACTIONS.items() if sample_count < limit)
        return next(fractions, 0) * self.pretrained

    def get_affordable_work(self, spec: JobSpec, total_work: float, sample_count: int) -> float:
        return total_work / sample_count / _get_work_ratio(spec.final)

    def get_training_work(self, encoding: Encoding, recipe: Recipe) -> int:
        return int(self.cost(encoding).work * _get_work_ratio(recipe))

    def restrict_to_available_weights(self) -> tuple[dict[str, Any], list[str]]:
        """Omit default models, other than the first, that an offline worker has not cached."""
        if "models" in self.config.model_fields_set:
            return {}, []
        first, *others = self.config.models
        models, notes = [first], []
        for model in others:
            try:
                _load_weights(model)
                models.append(model)
            except NasmithError:
                notes.append(f"The search omits {model}, whose weights are neither cached nor downloadable.")
        return {"models": models} if notes else {}, notes

    def prefetch_weights(self) -> None:
        for model in self.config.models if self.pretrained else ():
            for size in self.config.sizes:
                if options := get_size_options(model, size):
                    self.cost(_create_encoding(model, size))  # validates `size`
                _load_weights(model, **options)

    def source(self, encoding: Encoding) -> str:
        from nasmith_spaces.truncated_backbone import TruncatedBackbone

        values, options = self._get_arguments(encoding)
        arguments = ", ".join([*map(repr, values), *(f"{name}={value!r}" for name, value in options.items())])
        factory = f"def Network():\n    return TruncatedBackbone({arguments})"
        return join_sources(bundle_definitions(TruncatedBackbone), factory)

    def list_start_families(self) -> list[list[Encoding]]:
        """Return the first model whole, then shallower or cropped, and then the other models whole.

        The last stage is the most specific to the pretraining classes, so its blocks are dropped.
        """
        if 0 not in self.config.cuts:
            return []
        first, *others = self.config.models
        stages = list(self._list_stages(first, 0).items())
        widest, narrowest = max(self.config.centers), min(self.config.centers)
        variants = [(first, 0, widest), (first, 1, narrowest), (first, 1, widest), (first, 0, narrowest)]
        variants += [(model, 0, widest) for model in others]
        return [
            [
                _create_encoding(model, size, drop=dict(stages[::-1][:stage_count]), center=center)
                for size in sorted(self.config.sizes)
            ]
            for model, stage_count, center in dict.fromkeys(variants)
        ]

    @property
    def is_resizable(self) -> bool:
        configs = (get_pretrained_config(model, "space.models") for model in self.config.models)
        return len(set(self.config.sizes)) > 1 and not any(config.fixed_input_size for config in configs)

    def list_resized(self, encoding: Encoding) -> list[Encoding]:
        return [{**encoding, "size": size} for size in sorted(set(self.config.sizes))]

    def baselines(self) -> dict[str, list[Design]]:
        """Return the plain fine-tune of each model at every size, in ascending order.

        The label is the timm architecture, or the full model name if two models share an architecture.
        """
        settings = {**self.config.model_dump(mode="json"), "cuts": [0], "centers": [1.0]}
        architectures = {model: model.partition(".")[0] for model in self.config.models}
        model_counts = Counter(architectures.values())
        return {
            architecture if model_counts[architecture] == 1 else model: [
                Design("backbone", settings, _create_encoding(model, size))
                for size in sorted(set(self.config.sizes))
            ]
            for model, architecture in architectures.items()
        }


def _get_work_ratio(recipe: Recipe) -> float:
    """Return `WORK_RATIO` for `recipe`, whose frozen layers have no backward pass."""
    return WORK_RATIO * (1 - (recipe.freeze or 0))


def _create_encoding(
    model: str, size: int, cut: int = 0, head: str = "own", drop: Mapping[str, int] = {}, center: float = 1
) -> Encoding:
    """Options that change nothing are omitted, so that equal networks have equal encodings and keys."""
    drop = {name: count for name, count in sorted(drop.items()) if count}
    options = ({"drop": drop} if drop else {}) | ({"center": center} if center < 1 else {})
    return {"model": model, "cut": cut, "size": size, "head": head, **options}


def _get_margin(encoding: Encoding) -> int:
    """Return the pixels on each side of the input that are outside the center crop of `encoding`."""
    return round(float(encoding["size"] * (1 / encoding.get("center", 1) - 1) / 2))


@lru_cache(8)
def _load_weights(model: str, **size_options: Any) -> dict[str, Any]:
    """Return the state dict of `model` without its classifier, resized for `size_options` by timm."""
    import timm

    hint = "Remove it from space.models, or train from scratch with space stages"
    if size := size_options.get("img_size"):
        native_size = get_pretrained_config(model, "space.models").input_size[-1]
        hint += f". If timm cannot resize it to {size}, set space.sizes to [{native_size}]"
    create_model = partial(timm.create_model, model, num_classes=0, **size_options)
    return load_pretrained_weights(model, create_model, hint)


def _zero_classifier(classifier: nn.Module | tuple[nn.Module, ...]) -> None:
    """Zero the output layer of `classifier`, which is a tuple of heads in a distilled timm model."""
    from torch import nn

    for head in classifier if isinstance(classifier, tuple) else (classifier,):
        *_, output_layer = (module for module in head.modules() if isinstance(module, nn.Linear | nn.Conv2d))
        for parameter in output_layer.parameters():
            nn.init.zeros_(parameter)
