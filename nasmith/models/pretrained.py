"""Loads the configurations and weights of timm's pretrained models."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from nasmith.errors import NasmithError, SpecError, format_exception

# No colon or slash: timm would take such a name for a hub repository or a local directory.
ModelName = Annotated[str, Field(pattern=r"^[a-z0-9_]+(\.[a-z0-9_]+)?$", max_length=100)]

LOCAL_WEIGHT_PATHS: dict[str, Path] = {}
"""The path of this node's copy of each weights file, by its path on the master."""


@lru_cache(256)
def get_pretrained_config(model: str, setting: str) -> Any:
    """Return timm's `PretrainedCfg` for `model`. An error names `setting`, the source of the model name."""
    import timm

    with suppress(RuntimeError):  # an unknown tag
        if config := timm.get_pretrained_cfg(model):
            return config
    raise SpecError(f"{setting}: timm has no pretrained model {model!r}")


def get_size_options(model: str, size: int) -> dict[str, int]:
    """Return the arguments with which `timm.create_model` builds `model` for inputs of `size` pixels."""
    config = get_pretrained_config(model, "space.models")
    return {"img_size": size} if config.fixed_input_size and size != config.input_size[-1] else {}


def load_pretrained_weights(
    model: str, create_model: Callable[..., Any], hint: str, file: str | None = None
) -> dict[str, Any]:
    """Return the state dict of `create_model(pretrained=True, ...)`, a factory for the timm model `model`.

    The weights come from `file`, else from the Hugging Face cache with no network request, else from a
    download. `hint` ends the error message if they cannot be loaded.
    """
    import torch

    logging.getLogger("timm.models._builder").setLevel(logging.ERROR)  # it warns of the unused classifier
    path = file or _find_cached_weights(model)
    overlay = {"file": path, "custom_load": path.endswith(".npz")} if path else None
    try:
        with torch.random.fork_rng([]):  # callers cache the result, so loading must not advance the RNG
            return dict(create_model(pretrained=True, pretrained_cfg_overlay=overlay).state_dict())
    except Exception as error:
        if path := path or _find_cached_weights(model):  # the download may have succeeded
            message = f"{path} does not contain weights of {model} that match the network"
        else:
            message = f"the pretrained weights of {model} are neither cached nor downloadable"
        raise NasmithError(f"{message} ({format_exception(error):.300}). {hint}") from error


def _find_cached_weights(model: str) -> str | None:
    """Return the path in the Hugging Face cache of the file that timm would download for `model`."""
    from huggingface_hub import try_to_load_from_cache
    from timm.models._hub import HF_WEIGHTS_NAME, _get_safe_alternatives, hf_split

    config = get_pretrained_config(model, "model")
    if not config.hf_hub_id:  # timm reads other sources from torch's cache with no request
        return None
    repository, revision = hf_split(config.hf_hub_id)
    filename = config.hf_hub_filename or HF_WEIGHTS_NAME
    filenames = *_get_safe_alternatives(filename), filename
    paths = (try_to_load_from_cache(repository, name, revision=revision) for name in filenames)
    return next((path for path in paths if isinstance(path, str)), None)
