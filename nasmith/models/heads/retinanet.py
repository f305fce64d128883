"""RetinaNet's anchors and box decoding (Lin et al., ICCV 2017). Exports include their source."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert, nms

from nasmith.models.pyramid_network import PyramidNetwork, get_level_size

MIN_SCORE = 0.01
NMS_IOU = 0.5


class BatchedNms(nn.Module):
    """Non-maximum suppression for each image of a batch. The ONNX export substitutes ONNX's operator."""

    def forward(self, boxes: Tensor, scores: Tensor) -> Tensor:
        """Return a mask shaped like `scores`, with 1 for each box to keep.

        `boxes` is (batch, boxes, 4) in xyxy format. `scores` is (batch, boxes), sorted in descending order.
        """
        keep_mask = torch.zeros_like(scores)
        for row, image_boxes, image_scores in zip(keep_mask, boxes, scores, strict=True):
            candidate_count = int((image_scores > MIN_SCORE).sum())
            row[nms(image_boxes[:candidate_count], image_scores[:candidate_count], NMS_IOU)] = 1
        return keep_mask


class DetectionPostprocessor(nn.Module):
    """Converts the towers' outputs to at most `detections` boxes per image of `size` (height, width).

    Each position of the `levels` pyramid levels has an anchor for each pair of `scales` (in strides) and
    `ratios` (width over height).
    """

    def __init__(
        self, size: Sequence[int], levels: int, scales: list[float], ratios: Sequence[float], detections: int
    ):
        super().__init__()
        shapes = torch.tensor([(scale * r**0.5, scale / r**0.5) for scale in scales for r in ratios])
        anchors = []
        for level in range(3, 3 + levels):
            ys, xs = (torch.arange(get_level_size(length, level)) + 0.5 for length in size)
            centers = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1).view(-1, 1, 2)
            anchors.append(2**level * torch.cat(torch.broadcast_tensors(centers, shapes), -1).view(-1, 4))
        self.anchors = nn.Buffer(torch.cat(anchors), persistent=False)  # cxcywh, in pixels
        self.limits = nn.Buffer(torch.tensor([size[1], size[0]] * 2).float(), persistent=False)
        self.max_detections, self.class_offset, self.suppression = detections, max(size) + 1, BatchedNms()

    def forward(self, logits: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each image's boxes, scores and labels by descending score, padded with zeros."""
        _, anchor_count, num_classes = logits.shape
        candidate_count = min(max(1000, 5 * self.max_detections), anchor_count * num_classes)
        scores, indices = logits.flatten(1).topk(candidate_count)
        scores, anchor_indices, labels = scores.sigmoid(), indices // num_classes, indices % num_classes
        centers, sizes = self.anchors[anchor_indices].split(2, -1)
        shifts, log_scales = offsets.gather(1, anchor_indices[..., None].expand(-1, -1, 4)).split(2, -1)
        boxes = torch.cat([centers + shifts * sizes, log_scales.clamp(max=4).exp() * sizes], -1)
        boxes = box_convert(boxes, "cxcywh", "xyxy").clamp(min=0).minimum(self.limits)
        # The offset separates the classes, so that a box suppresses only boxes with the same label.
        keep_mask = self.suppression(boxes + self.class_offset * labels[..., None], scores)
        scores, order = (scores * keep_mask).topk(min(self.max_detections, scores.shape[1]))
        boxes = boxes.gather(1, order[..., None].expand(-1, -1, 4))
        return boxes * (scores[..., None] > 0), scores, labels.gather(1, order) * (scores > 0)


class Detector(PyramidNetwork):
    """`decoder` holds the keyword arguments of its `DetectionPostprocessor`."""

    def __init__(self, *args: Any, decoder: Mapping[str, Any], **kwargs: Any):
        super().__init__(*args, **kwargs)
        self.decoder = DetectionPostprocessor(**decoder)

    def decode(self, outputs: Sequence[Tensor], size: Sequence[int]) -> Any:
        return self.decoder(*outputs)
