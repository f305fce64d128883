import io
import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from nasmith.export.archive import ExportContext, create_archive
from nasmith.export.inference import ExportedModel, predict_files
from nasmith.export.traced_onnx import trace_classifier
from nasmith.jobs.local_job import LocalJob
from nasmith.schemas.job_spec import JobSpec

STANDALONE_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["nasmith", "nasmith_spaces"]))  # importing either now raises
import numpy, onnxruntime, torch, model
images = numpy.load("images.npy")
with torch.no_grad():
    numpy.save("torch.npy", model.load()(torch.from_numpy(images)))
numpy.save("onnx.npy", onnxruntime.InferenceSession("model.onnx").run(None, {"images": images})[0])
assert model.CLASSES[0] == sys.argv[1]
"""
UNESCAPED_CLASS_NAME = '""" \\ {0} \n raise SystemExit(9)'
BACKBONE = {"name": "backbone", "models": ["mobilenetv3_small_100"], "sizes": [32], "pretrained": False}
CASES = {
    "nsc": ({"name": "nsc", "width": 4, "repeats": 1}, "block-qnn-b"),
    "backbone": (BACKBONE, {"model": "mobilenetv3_small_100", "cut": 2, "size": 32, "head": "wide"}),
}


@pytest.fixture(scope="module", params=CASES)
def exported(request, digits, tmp_path_factory):
    """Return an export's directory, some test images, and the trained network's logits for them."""
    space, architecture = CASES[request.param]
    job = LocalJob(
        JobSpec.parse(
            {
                "data": {"path": str(digits), "size": 32},
                "space": space,
                "train": architecture,
                "final": {"epochs": 1},
            }
        )
    )
    factory = job.create_trainer_factory()
    trainer = factory.create_trainer(job.space, job.spec.train, job.spec.final, 0)
    trainer.run()
    logits, _ = next(
        trainer.iterate_outputs(factory.get_loader("test").view(5, trainer.train_loader.input), exact=True)
    )
    data = job.dataset.summary.model_copy(update={"classes": [UNESCAPED_CLASS_NAME, *"123456789"]})
    archive = create_archive(
        ExportContext(
            job.space, job.spec.train, trainer.network, trainer.train_loader.input, data, {"seed": 0}
        )
    )
    zipfile.ZipFile(io.BytesIO(archive)).extractall(directory := tmp_path_factory.mktemp("export"))
    return directory, job.dataset.splits["test"].images[:5], logits


def test_exported_source_and_onnx_match_network_without_nasmith(exported):
    directory, images, logits = exported
    np.save(directory / "images.npy", images.transpose(0, 3, 1, 2).astype(np.float32) / 255)
    subprocess.run([sys.executable, "-c", STANDALONE_SCRIPT, UNESCAPED_CLASS_NAME], cwd=directory, check=True)
    assert logits.std(0).max() > 0.01
    for name in ("torch.npy", "onnx.npy"):
        np.testing.assert_allclose(np.load(directory / name), logits, atol=1e-4)


def test_predict_matches_network_and_reports_corrupt_file(exported, tmp_path):
    directory, images, logits = exported
    for index, pixels in enumerate(images):
        Image.fromarray(pixels).save(tmp_path / f"{index}.PNG")
    (tmp_path / "broken.jpg").write_bytes(b"no")
    *rows, corrupt, single = predict_files(ExportedModel(directory), [tmp_path, tmp_path / "0.PNG"])
    classes = json.loads((directory / "metadata.json").read_text())["classes"]
    for row, expected in zip(rows, torch.softmax(logits, 1), strict=True):
        assert row["class"] == classes[expected.argmax()]
        assert row["probabilities"][row["class"]] == pytest.approx(expected.max().item(), abs=1e-4)
    assert "error" in corrupt and (single["image"], single["class"]) == (rows[0]["image"], rows[0]["class"])


def test_traced_export_is_refused_if_it_assumes_one_image():
    class FixedBatch(torch.nn.Module):
        def forward(self, images):
            return images.reshape(images.shape[0], -1)

    assert trace_classifier(FixedBatch(), (4, 4), ["logits"]) is None
    assert trace_classifier(torch.nn.Flatten(), (4, 4), ["logits"])
