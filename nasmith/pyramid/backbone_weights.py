"""Loads and freezes the weights of a pretrained backbone."""

from functools import lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from nasmith.errors import NasmithError, format_exception
from nasmith.models.batch_norm_folding import fuse_conv_bn
from nasmith.models.pretrained import LOCAL_WEIGHT_PATHS, get_pretrained_config, load_pretrained_weights
from nasmith.models.pyramid_network import Backbone
from nasmith.pyramid.backbone_spec import BackboneSpec

MAX_FROZEN_STRIDE = 4
"""Pretrained layers up to this stride are always frozen: they are the most expensive and change the least."""


def load_backbone_weights(spec: BackboneSpec, file: str | None) -> dict[str, Tensor]:
    """Return the state dict of the backbone `spec` from `file`, or from the hub if `file` is None."""
    get_pretrained_config(spec.name, "space.backbone")  # validates the name
    local_path = file and str(LOCAL_WEIGHT_PATHS.get(file, file))
    try:
        change_time = local_path and Path(local_path).stat().st_ctime_ns
    except OSError as error:
        raise NasmithError(f"space.weights: cannot read {file}: {format_exception(error)}") from error
    return _load_weights(spec, local_path, change_time)


@lru_cache(2)
def _load_weights(spec: BackboneSpec, file: str | None, change_time: object) -> dict[str, Tensor]:
    """Load the weights. `change_time` invalidates the cached result when `file` is replaced."""
    hint = "Set space.weights to a file of its weights, or train from scratch with space.pretrained=false"
    return load_pretrained_weights(spec.name, partial(Backbone, *spec), hint, file)


def freeze_backbone(backbone: Backbone, input_size: tuple[int, int], *, freeze_all: bool) -> None:
    """Freeze the batch norms and the layers up to `MAX_FROZEN_STRIDE`, or every parameter if `freeze_all`.

    Batch norms stay in eval mode, because the batch size is too small to estimate their statistics.
    `input_size` is (height, width). Modifies `backbone` in place.
    """
    backbone.freeze_batch_norm = True
    backbone.eval()
    image = torch.zeros(1, 3, input_size[0] + backbone.padding[0], input_size[1] + backbone.padding[1])
    frozen = parameters = list(backbone.parameters())
    if not freeze_all:
        frozen = [p for m in backbone.modules() if isinstance(m, nn.BatchNorm2d) for p in m.parameters()]
        if stage_count := sum(stride <= MAX_FROZEN_STRIDE for stride in backbone.strides):
            output = backbone.body(image)[stage_count - 1].sum()
            gradients = torch.autograd.grad(output, parameters, allow_unused=True)
            frozen += [p for p, gradient in zip(parameters, gradients, strict=True) if gradient is not None]
    for parameter in frozen:
        parameter.requires_grad_(False)
    fuse_conv_bn(backbone.body, image)
