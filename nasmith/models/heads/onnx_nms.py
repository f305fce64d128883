"""Non-maximum suppression as an ONNX operator."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.onnx import ops

from nasmith.models.heads.retinanet import MIN_SCORE, NMS_IOU


class OnnxBatchedNms(nn.Module):
    """Replaces `BatchedNms` during tracing, where its loop over images would fix the batch size."""

    def forward(self, boxes: Tensor, scores: Tensor) -> Tensor:
        options = torch.tensor([scores.shape[1]]), torch.tensor([NMS_IOU]), torch.tensor([MIN_SCORE])
        inputs = boxes, scores[:, None], *options
        shape: Any = (scores > 0).sum().item(), 3  # a symbolic dimension, whose value is never used
        selected = ops.symbolic("NonMaxSuppression", inputs, dtype=torch.int64, shape=shape, version=18)
        indices = selected[:, 0] * scores.shape[1] + selected[:, 2]
        return torch.zeros_like(scores).flatten().scatter(0, indices, (indices >= 0).float()).view_as(scores)
