import json

import onnx
import pytest
import torch
import torchvision
from PIL import Image

from nasmith.errors import NasmithError
from nasmith.pseudo_labeling.teachers import load_teacher
from tests.support.scenes import create_scene


@pytest.mark.parametrize(
    ("name", "task", "output_count"),
    [
        ("squeezenet1_1", "classification", 1),
        ("ssdlite320_mobilenet_v3_large", "detection", 3),
        ("lraspp_mobilenet_v3_large", "segmentation", 1),
    ],
)
def test_torchvision_teacher_has_task_and_output_shapes(monkeypatch, name, task, output_count):
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: {})
    monkeypatch.setattr(torch.nn.Module, "load_state_dict", lambda *_, **__: None)
    teacher = load_teacher(f"torchvision:{name}")
    first_output, *other_outputs = teacher.run(create_scene(0)[0])
    assert (teacher.task, 1 + len(other_outputs)) == (task, output_count)
    assert 0.5 < first_output.max() <= 1.001 if other_outputs else len(first_output) == len(teacher.classes)


def test_hugging_face_teacher_loads_from_directory(tmp_path):
    import transformers

    config = transformers.SegformerConfig(
        hidden_sizes=[8] * 4, num_attention_heads=[1] * 4, id2label={0: "a", 1: "b"}
    )
    transformers.SegformerForSemanticSegmentation(config).save_pretrained(tmp_path)
    transformers.SegformerImageProcessor(size={"height": 64, "width": 64}).save_pretrained(tmp_path)
    teacher = load_teacher(f"hf:{tmp_path}")
    assert (teacher.task, teacher.classes) == ("segmentation", ["a", "b"])
    assert teacher.run(Image.new("RGB", (30, 20)))[0].shape == (2, 16, 16)
    with pytest.raises(NasmithError, match="cannot load the teacher"):
        load_teacher(f"hf:{tmp_path / 'config.json' / 'missing'}")


def test_export_teacher_normalizes_boxes_by_input_size(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> detector (float[1, 3, 32, 64] images) => '
        "(float[1, 1, 4] boxes, float[1, 1] scores, int64[1, 1] labels) {"
        "boxes = Constant <value = float[1, 1, 4] {8, 8, 32, 24}> () "
        "scores = Constant <value = float[1, 1] {0.5}> () "
        "labels = Constant <value = int64[1, 1] {0}> () }"
    )
    onnx.save(model, tmp_path / "model.onnx")
    metadata = {"job": "abc", "task": "detection", "classes": ["a"], "preprocessing": {"size": [32, 64]}}
    (tmp_path / "metadata.json").write_text(json.dumps(metadata))
    teacher = load_teacher(str(tmp_path))
    assert (teacher.name, teacher.task, teacher.classes) == ("nasmith job abc", "detection", ["a"])
    outputs = [output.tolist() for output in teacher.run(Image.new("RGB", (30, 20)))]
    assert outputs == [[[0.125, 0.25, 0.5, 0.75]], [0.5], [0]]
