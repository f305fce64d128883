"""Generates the source of a network with a neck, and of the neck alone, for an export."""

from functools import partial
from pprint import pformat

from nasmith.pyramid.model_spec import PyramidModelSpec
from nasmith.utils.source_bundler import bundle_definitions, join_sources

_NETWORK_TEMPLATE = """
SETTINGS = {arguments}


class Network({network}):
    def __init__(self):
        super().__init__({neck}(**NECK), **SETTINGS)

    forward = {network}.predict
"""
_NECK_DOCSTRING = '''"""A trained feature pyramid exported by nasmith. It runs without nasmith.

`load()` replaces torchvision's FeaturePyramidNetwork. It was trained on {backbone}.
"""

'''
_NECK_LOADER_TEMPLATE = '''
from pathlib import Path


def load(path=Path(__file__).with_name("neck.safetensors"), **changes):
    """Return the neck with the weights at `path`, or untrained if `path` is None.

    `changes` override entries of NECK. For another backbone, pass path=None and channels=(...).
    """
    from safetensors.torch import load_file

    neck = {neck}(**NECK | changes)
    if path:
        neck.load_state_dict(load_file(path))
    return neck.eval()
'''


_format_literal = partial(pformat, width=100, sort_dicts=False)


def generate_network_source(spec: PyramidModelSpec) -> str:
    """Return source that defines `Network()` for `spec`, whose `forward` gives the task's final outputs."""
    neck, network = spec.neck.get_module_class(), spec.head.get_network_class()
    arguments = _format_literal(spec.get_network_arguments())
    footer = _NETWORK_TEMPLATE.format(neck=neck.__name__, network=network.__name__, arguments=arguments)
    return join_sources(bundle_definitions(neck, network), _format_neck_arguments(spec), footer)


def generate_neck_source(spec: PyramidModelSpec) -> str:
    """Return the content of `neck.py` for `spec`."""
    neck = spec.neck.get_module_class()
    loader = _NECK_LOADER_TEMPLATE.format(neck=neck.__name__)
    source = join_sources(bundle_definitions(neck), _format_neck_arguments(spec), loader)
    return _NECK_DOCSTRING.format(backbone=spec.backbone.name) + source


def _format_neck_arguments(spec: PyramidModelSpec) -> str:
    return f"NECK = {_format_literal(spec.get_neck_arguments())}"
