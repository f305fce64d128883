import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch.nn import functional
from torchvision.ops import box_convert, box_iou, sigmoid_focal_loss

from nasmith.models.heads.retinanet import DetectionPostprocessor
from nasmith.tasks.detection.anchor_matcher import AnchorMatcher, DetectionTarget
from nasmith.tasks.detection.coco_metrics import CocoEvaluation, summarize_precisions
from nasmith.tasks.detection.retinanet_criterion import RetinaNetCriterion
from tests.support.criteria import create_context

POSTPROCESSOR = DetectionPostprocessor((96, 128), 5, (2, 3), (0.5, 1, 2), 100)


def create_targets(image_count, max_box_count=6, seed=0):
    torch.manual_seed(seed)
    counts = torch.randint(max_box_count + 1, (image_count,)).tolist()
    boxes = [box_convert(torch.rand(n, 4) * 40 + 8, "xywh", "xyxy") for n in counts]
    return [DetectionTarget(c, torch.randint(3, (len(c),)), torch.rand(len(c)) < 0.15) for c in boxes]


def compute_metrics(targets, detections):
    return summarize_precisions(CocoEvaluation(targets, detections, 4, 100).compute_precisions())


def test_ap_is_one_for_ground_truth_and_ignores_detections_in_crowds():
    targets = create_targets(20)
    detections = []
    for boxes, labels, crowd, _ in targets:
        predicted_boxes = boxes + crowd[:, None] * torch.tensor([1, 1, -3, -3])
        detections.append((predicted_boxes, 0.5 + 0.4 * crowd, labels))
    assert any(target.crowd.any() for target in targets)
    assert compute_metrics(targets, detections) == {"ap": 1, "ap50": 1}


def test_ap_matches_pycocotools():
    targets, detections, annotations, results = create_targets(30), [], [], []
    for index, (target, noise) in enumerate(zip(targets, create_targets(30, seed=1), strict=True)):
        boxes = torch.cat([target.boxes + torch.randn_like(target.boxes).clamp(-2, 2) * 1.5, noise.boxes])
        detections.append((boxes, torch.rand(len(boxes)), torch.cat([target.labels, noise.labels])))
        for box, label, crowd in zip(
            box_convert(target.boxes, "xyxy", "xywh").tolist(), *target[1:3], strict=True
        ):
            fields = {"bbox": box, "area": box[2] * box[3], "iscrowd": int(crowd), "category_id": int(label)}
            annotations.append({"id": len(annotations) + 1, "image_id": index, **fields})
        for box, score, label in zip(
            box_convert(boxes, "xyxy", "xywh").tolist(), *detections[-1][1:], strict=True
        ):
            results.append({"image_id": index, "bbox": box, "score": float(score), "category_id": int(label)})
    reference = COCO()
    reference.dataset = {
        "images": [{"id": n} for n in range(30)],
        "categories": [{"id": n} for n in range(4)],
    }
    reference.dataset["annotations"] = annotations
    reference.createIndex()
    evaluator = COCOeval(reference, reference.loadRes(results), "bbox")
    evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
    assert 0.1 < evaluator.stats[0] < 0.9
    assert list(compute_metrics(targets, detections).values()) == pytest.approx(evaluator.stats[:2], abs=1e-6)


def test_matches_are_independent_of_batch_and_chunk_size(monkeypatch):
    targets, matcher = create_targets(12), AnchorMatcher(POSTPROCESSOR.anchors)
    unbatched = [matcher([target])[0] for target in targets]
    assert any(len(match.ignored) for match in unbatched) and not all(
        len(match.positives) for match in unbatched
    )
    torch.testing.assert_close(matcher(targets), unbatched)
    monkeypatch.setattr(
        "nasmith.tasks.detection.anchor_matcher._MAX_PAIR_COUNT", 5 * len(POSTPROCESSOR.anchors)
    )
    torch.testing.assert_close(matcher(targets), unbatched)


def test_matched_anchors_decode_to_their_boxes():
    (target,) = create_targets(1, max_box_count=200, seed=3)
    expected_boxes = target.boxes[~target.crowd]
    (match,) = AnchorMatcher(POSTPROCESSOR.anchors)([target])
    ious = box_iou(expected_boxes, box_convert(POSTPROCESSOR.anchors, "cxcywh", "xyxy"))
    assert set((ious.amax(0) > 0.501).nonzero()[:, 0].tolist()) <= set(match.positives.tolist())
    assert not set(match.positives.tolist()) & set(match.ignored.tolist())
    logits, offsets = (
        torch.full((1, len(POSTPROCESSOR.anchors), 3), -9.0),
        torch.zeros(1, len(POSTPROCESSOR.anchors), 4),
    )
    logits[0, match.positives, match.labels], offsets[0, match.positives] = 5, match.offsets
    boxes, scores, labels = (part[0] for part in POSTPROCESSOR(logits, offsets))
    best_ious, box_indices = box_iou(boxes[scores > 0], expected_boxes).max(1)
    assert len(best_ious) > 20 and best_ious.min() > 0.999
    assert torch.equal(labels[scores > 0], target.labels[~target.crowd][box_indices])


def test_small_box_matches_nearest_anchor():
    target = DetectionTarget(torch.tensor([[75.0, 51, 77, 53]]), torch.tensor([1]), torch.tensor([False]))
    (anchor,) = POSTPROCESSOR.anchors[AnchorMatcher(POSTPROCESSOR.anchors)([target])[0].positives]
    assert anchor[:2].tolist() == [76, 52]


@pytest.mark.parametrize("max_box_count", [0, 6])
def test_loss_and_gradient_match_reference_formula(max_box_count):
    targets, anchor_count = create_targets(3, max_box_count), len(POSTPROCESSOR.anchors)
    targets[0] = targets[0]._replace(crowd=torch.ones_like(targets[0].crowd))
    logits, offsets = ((4 * torch.randn(3, anchor_count, n)).requires_grad_() for n in (3, 4))
    logits.data[0, :2, 0] = torch.tensor([-200, 200])
    expected_loss, positive_count = 0, 0
    for index, match in enumerate(AnchorMatcher(POSTPROCESSOR.anchors)(targets)):
        one_hot, weights = torch.zeros(anchor_count, 3), torch.ones(anchor_count, 1)
        one_hot[match.positives, match.labels], weights[match.ignored] = 1, 0
        expected_loss += (sigmoid_focal_loss(logits[index], one_hot, 0.25, 1.5) * weights).sum()
        expected_loss += 12.5 * functional.huber_loss(
            offsets[index, match.positives], match.offsets, "sum", 0.1
        )
        positive_count += len(match.positives)
    expected_loss = expected_loss / (positive_count + 1)
    criterion = RetinaNetCriterion(create_context(3, "ap"), POSTPROCESSOR)
    actual_loss = criterion.compute_loss([(logits, offsets)], targets)
    assert np.isfinite(actual_loss.item()) and actual_loss.item() == pytest.approx(
        expected_loss.item(), rel=1e-4
    )
    gradients = [torch.autograd.grad(loss, (logits, offsets)) for loss in (actual_loss, expected_loss)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
