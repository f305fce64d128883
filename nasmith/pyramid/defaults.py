"""Default backbone modes, input resolution and trial subsets of a job on a neck space."""

import math
from collections.abc import Sequence

from nasmith.errors import SpecError
from nasmith.pyramid.backbone_spec import BackboneSpec
from nasmith.schemas.data import DataSummary
from nasmith.schemas.job_spec import JobSpec, Proxy
from nasmith.schemas.worker import PreparationResult

MIN_SAMPLE_COUNT = 6_000
"""Below this many samples in final training, more steps improve the score more than a larger network does."""
NECK_WORK_RATIO = 0.3
"""The work of a neck and its heads, relative to the backbone's, that is allowed under any time budget."""
FROZEN_WORK_RATIO = 0.25
"""The work of a frozen backbone relative to a trained one."""
RESOLUTIONS, MIN_INPUT_SIZE = (1, 0.75, 0.5), 224
MAX_CACHING_TIME_FRACTION = 0.2
"""The largest fraction of the search time that computing the cached feature maps may take."""
VAL_FRACTION = 0.25
MAX_VAL_IMAGE_COUNTS = {"cpu": 200, "cuda": 2000}
_NECK_AND_HEAD_SETTINGS = {"width", "stacks", "head_depth", "anytime", "dropblock"}


def resolve_backbone_modes(
    spec: JobSpec, backbone: BackboneSpec, max_work: float, pretrained: bool, cacheable: bool
) -> JobSpec:
    """Return `spec` with `proxy.backbone` and `final.backbone` set.

    `max_work` is final training's budget per sample. `cacheable` is whether trials can run on cached
    feature maps.
    """
    is_affordable = (1 + NECK_WORK_RATIO) * backbone.cost.work <= max_work
    final_mode = spec.final.backbone or ("trained" if is_affordable else "frozen")
    trial_mode = "trained" if not pretrained else "cached" if cacheable else "frozen"
    proxy_mode = spec.proxy.backbone or (final_mode if spec.supernet else trial_mode)
    for section, mode in ("proxy", proxy_mode), ("final", final_mode):
        if mode != "trained" and not pretrained:
            raise SpecError(f"{section}.backbone={mode!r} requires space.pretrained=true")
    if proxy_mode == "cached" and not cacheable:
        raise SpecError("proxy.backbone='cached' requires this space to override `split_backbone`")
    if proxy_mode == "cached" and (names := (spec.proxy.space or {}).keys() - _NECK_AND_HEAD_SETTINGS):
        raise SpecError(f"proxy.space.{min(names)} cannot be set with proxy.backbone='cached'")
    proxy = spec.proxy.model_copy(update={"backbone": proxy_mode})
    final = spec.final.model_copy(update={"backbone": final_mode})
    return spec.model_copy(update={"proxy": proxy, "final": final})


def resolve_resolution(spec: JobSpec, backbone: BackboneSpec, max_work: float) -> JobSpec:
    """Return `spec` with the highest `space.resolution` that fits `max_work` per sample, else the lowest."""
    backbone_ratio = FROZEN_WORK_RATIO if spec.final.backbone == "frozen" else 1
    min_work = (NECK_WORK_RATIO + backbone_ratio) * backbone.cost.work
    candidates = [r for r in RESOLUTIONS if r == 1 or r * math.prod(backbone.size) ** 0.5 >= MIN_INPUT_SIZE]
    resolution = next((r for r in candidates if min_work * r**2 <= max_work), candidates[-1])
    space = spec.space.model_validate({**spec.space.model_dump(), "resolution": resolution})
    return spec.model_copy(update={"space": space})


def compute_affordable_work(spec: JobSpec, backbone_work: int, total_work: float, sample_count: int) -> float:
    """Return the largest network work at which `total_work` covers `sample_count` training samples."""
    saved_work = (1 - FROZEN_WORK_RATIO) * backbone_work * (spec.final.backbone == "frozen")
    min_work = (1 + NECK_WORK_RATIO) * backbone_work
    return max(total_work / max(sample_count, MIN_SAMPLE_COUNT) + saved_work, min_work)


def resolve_cached_subset(
    proxy: Proxy,
    backbones: Sequence[BackboneSpec],
    prepared: PreparationResult,
    sample_count: int,
    seconds: float | None,
) -> Proxy:
    """Return `proxy` with as many images as `proxy.cache_gb` and the search's `seconds` allow.

    The feature maps of all `backbones` are cached. `epochs` gives a trial `sample_count` samples.
    """
    data, hardware = prepared.data, prepared.hardware
    bytes_per_image = 2 * sum(backbone.value_count for backbone in backbones)
    max_count = cache_capacity = int(proxy.cache_gb * 1e9 / bytes_per_image)
    if seconds:
        work = FROZEN_WORK_RATIO * sum(backbone.cost.work for backbone in backbones)
        max_count = min(max_count, int(MAX_CACHING_TIME_FRACTION * seconds * hardware.work_per_second / work))
    min_count = max(2, len(data.classes))  # the first images of each split cover every class
    val_count = max(min_count, min(MAX_VAL_IMAGE_COUNTS[hardware.device], int(VAL_FRACTION * max_count)))
    val_count = min(data.splits["val"].images, proxy.val_images or val_count)
    train_count = min(data.splits["train"].images, proxy.images or max(min_count, max_count - val_count))
    if (image_count := train_count + val_count) > cache_capacity:
        required = f"{image_count:,} images need {image_count * bytes_per_image / 1e9:.2g} GB"
        raise SpecError(f"proxy.cache_gb is {proxy.cache_gb:g}, but the feature maps of {required}")
    epochs = proxy.epochs or round(sample_count / train_count, 2) or 0.01
    return proxy.model_copy(update={"images": train_count, "val_images": val_count, "epochs": epochs})


def list_settings_notes(spec: JobSpec, data: DataSummary) -> list[str]:
    """Return notes for the user on the resolved settings of `spec` that trade accuracy for time."""
    proxy, train_count, notes = spec.proxy, data.splits["train"].images, []
    if proxy.backbone == "cached" and proxy.images and proxy.images < train_count:
        notes.append(
            f"Trials use a fixed subset of {proxy.images:,} of the {train_count:,} training images, to fit "
            "the time budget and `proxy.cache_gb`. Final training uses all of them."
        )
    if spec.final.enabled and spec.final.backbone == "frozen":
        notes.append("The backbone stays frozen in final training. A larger time budget would fine-tune it.")
    if spec.final.backbone and (resolution := spec.space.settings.get("resolution") or 1) < 1:
        notes.append(f"The network input is {resolution:.0%} of that size (`space.resolution`).")
    return notes
