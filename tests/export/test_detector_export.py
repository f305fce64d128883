import io
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from nasmith.export.archive import ExportContext, create_archive
from nasmith.export.inference import ExportedModel, predict_files
from tests.support.scenes import CLASS_NAMES

STANDALONE_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["nasmith", "nasmith_spaces"]))  # importing either now raises
import numpy, onnxruntime, timm, torch, model, neck
from torchvision.models.detection import RetinaNet

images = numpy.load("images.npy")
for stacks, file in ((1, "model-1.onnx"), (2, "model.onnx")):
    with torch.no_grad():
        numpy.savez(f"torch{stacks}.npz", *model.load()(torch.from_numpy(images), stacks))
    numpy.savez(f"onnx{stacks}.npz", *onnxruntime.InferenceSession(file).run(None, {"images": images}))

body = timm.create_model("test_resnet", features_only=True, out_indices=(2, 3, 4), feature_cls="dict")
backbone = torch.nn.Sequential(body, neck.load())
backbone.out_channels = backbone[1].out_channels
expected_state = model.load().network.top.neck.state_dict()
torch.testing.assert_close(backbone[1].state_dict(), expected_state, rtol=0, atol=0)
retina = RetinaNet(backbone, 3, min_size=333, max_size=500).train()
target = {"boxes": torch.tensor([[10.0, 10, 90, 90]]), "labels": torch.tensor([1])}
sum(retina([torch.rand(3, 333, 500)], [target]).values()).backward()
assert all(p.grad.isfinite().all() for p in backbone[1].parameters())
"""


@pytest.fixture(scope="module")
def exported(detection_job, tmp_path_factory):
    """Return an anytime detector's export directory, some test images, and its predictions by stack count."""
    job = detection_job(train="nas-fpn", space={"stacks": 2, "anytime": True}, final={"epochs": 25})
    factory = job.create_trainer_factory()
    trainer = factory.create_trainer(job.space, job.spec.train, job.spec.final, 0)
    trainer.run()
    test_result = factory.evaluate_test(trainer, job.space, job.spec.train, lambda _: None)
    first, last = test_result.spread.exits
    assert first.macs < last.macs and last.test_metrics == test_result.metrics != first.test_metrics
    inputs, _ = next(trainer.get_loader("test", 3).iterate_in_order(3))
    with torch.no_grad():
        predictions = {stacks: trainer.network.predict(inputs, stacks) for stacks in (1, 2)}
    metadata = {"exits": [first.model_dump(), last.model_dump()]}
    archive = create_archive(
        ExportContext(
            job.space,
            job.spec.train,
            trainer.network,
            trainer.train_loader.input,
            job.dataset.summary,
            metadata,
        )
    )
    zipfile.ZipFile(io.BytesIO(archive)).extractall(directory := tmp_path_factory.mktemp("export"))
    return directory, job.dataset.splits["test"].images[:3], predictions


def test_export_matches_detector_and_neck_works_in_torchvision(exported):
    directory, images, predictions = exported
    np.save(directory / "images.npy", images.transpose(0, 3, 1, 2).astype(np.float32) / 255)
    subprocess.run([sys.executable, "-c", STANDALONE_SCRIPT], cwd=directory, check=True)
    for stacks, expected in predictions.items():
        assert (expected[1][:, 0] > 0.1).all()
        for runtime in ("torch", "onnx"):
            boxes, scores, labels = np.load(directory / f"{runtime}{stacks}.npz").values()
            np.testing.assert_allclose(scores, expected[1], atol=1e-4)
            # Later rows have such similar scores that rounding may swap them.
            np.testing.assert_allclose(boxes[:, :3], expected[0][:, :3], atol=1e-2)
            np.testing.assert_array_equal(labels[:, :3], expected[2][:, :3])


def test_predict_returns_original_coordinates_and_keeps_input_file(exported, tmp_path):
    directory, images, predictions = exported
    Image.fromarray(images[0]).resize((288, 128), Image.Resampling.NEAREST).save(
        image_path := tmp_path / "a.jpg", quality=100, subsampling=0
    )
    original_bytes = image_path.read_bytes()
    (row,) = predict_files(
        ExportedModel(directory, stacks=1), [image_path], min_score=0.05, output_directory=tmp_path
    )
    box, _, label = (output[0, 0] for output in predictions[1])
    assert row["boxes"][0]["class"] == CLASS_NAMES[label]
    assert row["boxes"][0]["box"] == pytest.approx((box * torch.tensor([3, 2, 3, 2])).tolist(), abs=6)
    assert image_path.read_bytes() == original_bytes
    annotated = np.asarray(Image.open(row["drawn"]), int)
    assert (
        annotated.shape == (128, 288, 3)
        and np.abs(annotated - np.asarray(Image.open(image_path))).max() > 100
    )
