"""Published search settings, which a job's settings override."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

BLOCKQNN_AGENT: dict[str, Any] = {
    "alpha": 0.01,
    "gamma": 1.0,
    "rewards": "raw",
    "initial_q": 50.0,
    "batch": 64,
    "updates": 64,
    "epsilon": [[1.0, 95], [0.9, 7], [0.8, 7], [0.7, 7], [0.6, 10],
                [0.5, 10], [0.4, 10], [0.3, 10], [0.2, 10], [0.1, 12]],
    "count_repeats": True,
    "predictions": 0,
}  # fmt: skip
"""The `q_learning` settings that reproduce the BlockQNN paper's agent, for rewards in percent."""

_SEARCH_ONLY = {"halving": {"levels": 1}, "final": {"enabled": False}, "max_work": 10**15}
_FULL_SIZE_PROXY = {"space": {}, "images": 10**9, "val_images": 10**9}


def _merge_settings(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `overrides` into a copy of `defaults`, recursively.

    A section that names a different plug-in replaces the default section instead of being merged with it.
    """
    merged = dict(defaults)
    for key, value in overrides.items():
        default = merged.get(key)
        if isinstance(value, BaseModel):
            value = value.model_dump(exclude_unset=True)
        if isinstance(default, dict) and isinstance(value, str) and "name" in default:
            value = {"name": value}
        if isinstance(default, dict) and isinstance(value, dict):
            is_same_plugin = "name" not in value or value["name"] == default.get("name")
            value = _merge_settings(default, value) if is_same_plugin else value
        merged[key] = value
    return merged


def _apply_blockqnn(job: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `job` into the settings of Zhong et al., CVPR 2018. docs/jobs.md lists the unspecified ones."""
    preset = {
        "space": {"name": "nsc", "max_layers": 23, "skeleton": "cifar", "width": 32, "repeats": 4},
        "agent": {"name": "q_learning", **BLOCKQNN_AGENT},
        "budget": {"trials": 178 * 64},
        "reward": {"metric": "accuracy", "scale": 100, "macs_weight": 1, "density_weight": 8},
        **_SEARCH_ONLY,
        "proxy": {
            **_FULL_SIZE_PROXY,
            "epochs": 12,
            "batch_size": 256,
            "optimizer": "adamw",
            "lr": 0.001,
            "weight_decay": 0,
            "schedule": "steps",
            "step_epochs": 5,
            "step_factor": 0.2,
            "restarts": 3,
            "label_smoothing": 0,
            "augment": {"flip": False, "shift": 0, "cutout": 0},
            "precision": "float32",
        },
    }
    data = {} if job.get("trainer") == "external" else {"data": {"name": "cifar100"}}
    return {**data, **_merge_settings(preset, job)}


def _apply_nas_fpn(job: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `job` into the settings of Ghiasi et al., CVPR 2019. docs/necks.md lists the unspecified ones."""
    detector = {"backbone": "resnet10t", "pretrained": False, "width": 256, "stacks": 3, "head_depth": 4}
    preset = {
        "space": {"name": "nas_fpn", **detector, "anchor_scale": 4, "anchor_ratios": [0.5, 1, 2]},
        "agent": {"name": "ppo"},
        "budget": {"trials": 8000},
        **_SEARCH_ONLY,
        "proxy": {
            **_FULL_SIZE_PROXY,
            "epochs": 10,
            "batch_size": 64,
            "optimizer": "sgd",
            "lr": 0.08,
            "weight_decay": 1e-4,
            "schedule": "steps",
            "step_epochs": 8,
            "step_factor": 0.1,
            "warm_up_steps": 500,
            "augment": {"shift": 0, "zoom": 0.2},
        },
    }
    if data := job.get("data"):
        preset["data"] = {"size": 512}
        job = {**job, "data": {"path": data} if isinstance(data, str) else data}
    return _merge_settings(preset, job)


PRESETS = {"blockqnn": _apply_blockqnn, "nas_fpn": _apply_nas_fpn}
