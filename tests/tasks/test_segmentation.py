import io
import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import jaccard_score

from nasmith.export.archive import ExportContext, create_archive
from nasmith.export.inference import ExportedModel, predict_files
from nasmith.models.necks.solver_metrics import measure_fixed_point_distance
from nasmith.schemas.data import BoxFit, Input
from nasmith.schemas.job_spec import Augment
from nasmith.tasks.segmentation.head import PixelClassifierHead
from tests.support.criteria import create_context
from tests.support.scenes import COLORS

STANDALONE_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["nasmith", "nasmith_spaces"]))  # Importing either now raises.
import numpy, onnxruntime, torch, model

images = numpy.load("images.npy")
with torch.no_grad():
    torch_logits = model.load()(torch.from_numpy(images))
onnx_logits = onnxruntime.InferenceSession("model.onnx").run(None, {"images": images})
numpy.savez("logits.npz", torch_logits, *onnx_logits)
"""
NECKS = {
    "bifpn": {"resolution": 1, "fusion": "fast"},
    "ifpn": {"form": "pyramid", "blocks": 0, "solver": "broyden", "steps": 3, "tolerance": 0.1},
}


def test_miou_matches_scikit_learn_on_labeled_pixels():
    torch.manual_seed(0)
    logits, masks = torch.randn(30, 6 * 5, 4), torch.randint(3, (30, 6, 5), dtype=torch.uint8)
    masks[torch.rand(masks.shape) < 0.2] = 255
    criterion = PixelClassifierHead(4, (24, 20), 1, BoxFit()).create_criterion(
        create_context(4, "miou", masks=masks.numpy())
    )
    batches = (
        ([(outputs,)], targets) for outputs, targets in zip(logits.split(7), masks.split(7), strict=True)
    )
    result = criterion.evaluate_test(batches, epochs=1).model_dump()

    def compute_reference(rows, average="macro"):
        expected, predicted = masks[rows].flatten(), logits[rows].argmax(2).flatten()
        return jaccard_score(
            expected[expected < 255], predicted[expected < 255], labels=[0, 1, 2], average=average
        )

    assert result["metrics"]["miou"] == pytest.approx(compute_reference(slice(None)))
    assert result["spread"]["per_class"] == pytest.approx([*compute_reference(slice(None), None), None])
    assert result["spread"]["jackknife"][3] == pytest.approx(compute_reference(torch.arange(30) % 20 != 3))


def test_augmented_masks_stay_aligned_with_images(detection_job, masked):
    loader = detection_job(data=str(masked)).create_trainer_factory().get_loader("train")
    batches = loader.view(None, Input((64, 96), (0, 0, 0), (1, 1, 1)))
    images, masks = next(batches.iterate_shuffled(12, Augment(flip=True, shift=0.2, zoom=0.5), seed=0))
    assert (masks == 255).any() and images.sum(1)[masks == 255].mean() < 0.05
    for label, color in enumerate(COLORS.values(), 1):
        is_object = (images - torch.tensor(color)[:, None, None] / 255).abs().amax(1) < 0.3
        assert (is_object & (masks == label)).sum() > 0.93 * (is_object | (masks == label)).sum()


@pytest.mark.parametrize("name", NECKS)
def test_trained_segmenter_and_export_predict_same_masks(detection_job, masked, tmp_path, name):
    job = detection_job(data=str(masked), train=NECKS[name], space={"name": name}, final={"epochs": 20})
    factory, encoding = job.create_trainer_factory(), job.spec.train
    trainer = factory.create_trainer(job.space, encoding, job.spec.final, 0)
    trainer.run()
    assert factory.evaluate_test(trainer, job.space, encoding, lambda _: None).metrics["miou"] > 0.6
    with torch.no_grad():
        expected = trainer.network.predict(next(trainer.get_loader("test", 3).iterate_in_order(3))[0])
    metadata = measure_fixed_point_distance(
        trainer.network, next(trainer.get_loader("val", 4).iterate_in_order(4))[0]
    )
    archive = create_archive(
        ExportContext(
            job.space, encoding, trainer.network, trainer.train_loader.input, job.dataset.summary, metadata
        )
    )
    zipfile.ZipFile(io.BytesIO(archive)).extractall(tmp_path)
    images = job.dataset.splits["test"].images[:3]
    np.save(tmp_path / "images.npy", images.transpose(0, 3, 1, 2).astype(np.float32) / 255)
    subprocess.run([sys.executable, "-c", STANDALONE_SCRIPT], cwd=tmp_path, check=True)
    for logits in np.load(tmp_path / "logits.npz").values():
        np.testing.assert_allclose(logits, expected, atol=2e-3)
    if name == "ifpn":
        assert 0 < json.loads((tmp_path / "metadata.json").read_text())["unrolled"]["difference"] < 0.5

    Image.fromarray(images[0]).resize((288, 128), Image.Resampling.NEAREST).save(
        image_path := tmp_path / "a.png"
    )
    original_bytes, (row,) = (
        image_path.read_bytes(),
        predict_files(ExportedModel(tmp_path), [image_path], output_directory=tmp_path),
    )
    mask = np.asarray(Image.open(row["mask"]))
    assert mask.shape == (128, 288) and (mask[::2, 1::3] == expected[0].argmax(0).numpy()).mean() > 0.98
    assert row["areas"]["0"] == pytest.approx((mask == 0).mean())
    assert image_path.read_bytes() == original_bytes and Image.open(row["drawn"]).height == 128
