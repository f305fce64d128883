"""Pseudo-labels must locate an object correctly, whatever the teacher's preprocessing.

The processors and models are real. Only the models' outputs are replaced, by the location of the bright
pixels in the input that they received.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import numpy as np
import pytest
import torch
import torchvision
import transformers
from PIL import Image

from nasmith.data.prepare import read_source_for_labeling
from nasmith.pseudo_labeling.labeler import pseudo_label
from nasmith.pseudo_labeling.teachers import load_teacher
from nasmith.schemas.data import DataSpec

OBJECT_BOX = (0.1, 0.6, 0.4, 0.9)
IMAGE_SIZES = [(160, 80), (70, 120)]
INPUT_SIZE = {"height": 64, "width": 64}
CROP = {"size": {"shortest_edge": 80}, "do_center_crop": True, "crop_size": INPUT_SIZE}
PAD = {"size": {"max_height": 64, "max_width": 64}, "do_pad": True, "pad_size": INPUT_SIZE}
TRANSFORMER = {
    "hidden_size": 8,
    "num_attention_heads": 1,
    "intermediate_size": 8,
    "id2label": {0: "background", 1: "object"},
}


def find_bright_pixels(pixel_values):
    green = pixel_values[:, 1]
    return green > (green.min() + green.max()) / 2


def compute_logits(pixel_values):
    return 20.0 * torch.nn.functional.one_hot(find_bright_pixels(pixel_values).long(), 2).permute(0, 3, 1, 2)


def compute_normalized_box(mask):
    rows, columns = np.nonzero(mask)
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) / (mask.shape[::-1] * 2)


def replace_outputs(monkeypatch, model_class):
    original_forward = model_class.forward

    def forward(self, pixel_values, **inputs):
        outputs = original_forward(self, pixel_values, **inputs)
        if "pred_boxes" in outputs:
            box = torch.tensor(compute_normalized_box(find_bright_pixels(pixel_values)[0].numpy()))
            outputs.pred_boxes[:] = torchvision.ops.box_convert(box, "xyxy", "cxcywh")
            outputs.logits[:] = -20
            outputs.logits[0, 0, 1] = 20
        else:
            outputs.logits = compute_logits(pixel_values)
        return outputs

    monkeypatch.setattr(model_class, "forward", forward)


def label_images(directory, teacher_name):
    """Return the manifest entries that the teacher writes to `directory / "output"` for two images."""
    (directory / "images").mkdir()
    for index, size in enumerate(IMAGE_SIZES):
        image = Image.new("RGB", size)
        image.paste("white", np.multiply(OBJECT_BOX, size * 2).round().astype(int).tolist())
        image.save(directory / "images" / f"{index}.png")
    source = read_source_for_labeling(DataSpec(path=str(directory / "images"), task="all"), directory)
    pseudo_label(source, [load_teacher(teacher_name)], directory / "output")
    entries = json.loads((directory / "output/multitask.json").read_text())["images"]
    assert len(entries) == len(IMAGE_SIZES)
    return entries


def assert_masks_aligned(directory, teacher_name):
    for entry in label_images(directory, teacher_name):
        mask = np.asarray(Image.open(directory / "output" / entry["mask"]))
        assert compute_normalized_box(mask == 1) == pytest.approx(OBJECT_BOX, abs=0.02)
        assert (mask != 255).mean() > 0.99


@pytest.fixture(scope="module")
def segmenter():
    """A model that accepts only 64x64 inputs."""
    config = transformers.BeitConfig(
        image_size=64,
        num_hidden_layers=4,
        out_indices=[1, 2, 3, 4],
        use_absolute_position_embeddings=True,
        use_auxiliary_head=False,
        **TRANSFORMER,
    )
    return transformers.BeitForSemanticSegmentation(config)


@pytest.mark.parametrize(
    ("processor_name", "settings"),
    [
        ("MobileViT", CROP),
        ("MobileNetV2", CROP),
        ("Beit", CROP | {"size": {"height": 80, "width": 80}}),
        ("DPT", {"size": {"height": 48, "width": 48}, "do_pad": True, "size_divisor": 64}),
        ("Segformer", {"size": INPUT_SIZE}),
    ],
)
def test_hugging_face_masks_are_aligned(tmp_path, monkeypatch, segmenter, processor_name, settings):
    segmenter.save_pretrained(tmp_path / "model")
    getattr(transformers, f"{processor_name}ImageProcessor")(**settings).save_pretrained(tmp_path / "model")
    replace_outputs(monkeypatch, type(segmenter))
    assert_masks_aligned(tmp_path, f"hf:{tmp_path / 'model'}")


@pytest.mark.parametrize(
    ("processor_name", "settings"),
    [
        ("Yolos", PAD),
        ("Detr", PAD),
        ("RTDetr", PAD),
        ("Detr", {"size": {"shortest_edge": 64, "longest_edge": 112}}),
    ],
)
def test_hugging_face_boxes_are_aligned(tmp_path, monkeypatch, processor_name, settings):
    config = transformers.YolosConfig(image_size=[64, 64], num_hidden_layers=1, **TRANSFORMER)
    transformers.YolosForObjectDetection(config).save_pretrained(tmp_path / "model")
    getattr(transformers, f"{processor_name}ImageProcessor")(**settings).save_pretrained(tmp_path / "model")
    replace_outputs(monkeypatch, transformers.YolosForObjectDetection)
    for entry in label_images(tmp_path, f"hf:{tmp_path / 'model'}"):
        assert [item["box"] for item in entry["objects"]] == [pytest.approx(OBJECT_BOX, abs=0.02)]


def test_torchvision_masks_are_aligned(tmp_path, monkeypatch):
    class Segmenter(torch.nn.Module):
        def forward(self, pixel_values):
            return {"out": compute_logits(pixel_values)}

    monkeypatch.setattr(torchvision.models, "get_model", lambda *_, **__: Segmenter())
    assert_masks_aligned(tmp_path, "torchvision:lraspp_mobilenet_v3_large")


@pytest.fixture
def hub_requests(monkeypatch):
    """Replace the hub with an empty one on loopback, and yield the paths requested from it."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(transformers.utils.hub.hf_api(), "endpoint", endpoint)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield paths
        server.shutdown()


def test_cached_hugging_face_teacher_makes_no_request(tmp_path, monkeypatch, segmenter, hub_requests):
    repository, revision = tmp_path / "models--owner--segmenter", "0" * 40
    segmenter.save_pretrained(repository / "snapshots" / revision)
    transformers.BeitImageProcessor().save_pretrained(repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    assert load_teacher("hf:owner/segmenter").classes == ["background", "object"]
    assert hub_requests == []
