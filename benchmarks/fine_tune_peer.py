"""The peer for photographs: a plain timm fine-tune of MobileNetV3-large on all cores, for a fixed time."""

import time
from typing import Any

import timm
import torch
from timm.data import DEFAULT_CROP_PCT, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn
from torch.utils import data
from torchvision import transforms

from benchmarks.plain import DecodedImages
from nasmith.data.dataset import Dataset
from nasmith.export.onnx_file import export_to_onnx
from nasmith.export.time_model import measure_latency_ms
from nasmith.training.device import detect_hardware

MODEL, SIZE = "mobilenetv3_large_100.ra_in1k", 160
LR, WARM_UP_FRACTION, BATCH_SIZE = 0.001, 0.15, 32


def run_fine_tune(dataset: Dataset, seconds: float, seed: int) -> dict[str, Any]:
    """Train on the decoded `dataset` for `seconds`. Testing and exporting do not count against that time."""
    torch.manual_seed(seed)
    class_count, bf16 = len(dataset.summary.classes), detect_hardware(use_gpu=False).bf16
    network: Any = timm.create_model(MODEL, pretrained=True, num_classes=class_count)
    network.to(memory_format=torch.channels_last)
    for parameter in network.get_classifier().parameters():
        nn.init.zeros_(parameter)
    optimizer = torch.optim.AdamW(network.parameters(), LR, weight_decay=0.02, fused=True)
    augment = transforms.RandomResizedCrop(SIZE, (0.35, 1)), transforms.RandomHorizontalFlip()
    batches = _create_loader(dataset, "train", *augment)
    started_at, step = time.monotonic(), 0
    while time.monotonic() < started_at + seconds:
        for images, labels in batches:
            if (fraction := (time.monotonic() - started_at) / seconds) >= 1:
                break
            optimizer.param_groups[0]["lr"] = LR * min(
                fraction / WARM_UP_FRACTION, (1 - fraction) / (1 - WARM_UP_FRACTION)
            )
            with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                logits = network(images.contiguous(memory_format=torch.channels_last))
            nn.functional.cross_entropy(logits.float(), labels, label_smoothing=0.1).backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
    network.eval()
    # The network reads the whole image or timm's usual center crop, whichever is better on validation.
    center = max((1, DEFAULT_CROP_PCT), key=lambda c: _find_hits(network, dataset, "val", c).sum().item())
    hits = _find_hits(network, dataset, "test", center)
    labels = torch.tensor(dataset.splits["test"].labels)
    recalls = labels.bincount(hits.double()) / labels.bincount()
    onnx_model = export_to_onnx(network, (SIZE, SIZE), ["logits"])
    return {
        "metrics": {"accuracy": hits.double().mean().item(), "balanced_accuracy": recalls.nanmean().item()},
        "center": center,
        "epochs": step / len(batches),
        "latency_ms": min(measure_latency_ms(onnx_model) for _ in range(3)),
        "seconds": seconds,
    }


@torch.no_grad()
def _find_hits(network: nn.Module, dataset: Dataset, split: str, center: float) -> torch.Tensor:
    steps = transforms.Resize((round(SIZE / center),) * 2), transforms.CenterCrop(SIZE)
    return torch.cat([network(x).argmax(1) == labels for x, labels in _create_loader(dataset, split, *steps)])


def _create_loader(dataset: Dataset, split: str, *steps: Any) -> data.DataLoader[Any]:
    images, is_training = DecodedImages(dataset, split, None), split == "train"
    normalize = transforms.Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
    images.transform = transforms.Compose([*steps, transforms.ToTensor(), normalize])
    return data.DataLoader(images, BATCH_SIZE, shuffle=is_training, drop_last=is_training)
