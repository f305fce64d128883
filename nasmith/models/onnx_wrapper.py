"""Prepares a network with a neck for tracing to ONNX."""

import copy

from torch import Tensor, nn

from nasmith.models.heads.onnx_nms import OnnxBatchedNms
from nasmith.models.heads.retinanet import BatchedNms
from nasmith.models.pyramid_network import PyramidNetwork


class InferenceWrapper(nn.Module):
    """Calls `predict` on a copy of `network` that uses ONNX's NMS operator, so it can only be traced."""

    def __init__(self, network: PyramidNetwork, stacks: int | None) -> None:
        super().__init__()
        self.network, self.stacks = copy.deepcopy(network), stacks
        for name, module in network.named_modules():
            if isinstance(module, BatchedNms):
                self.network.set_submodule(name, OnnxBatchedNms())

    def forward(self, images: Tensor) -> object:
        return self.network.predict(images, self.stacks)
