"""Training of networks with a neck, and the defaults of their jobs."""

import copy

import pytest
import timm
import torch

from nasmith.errors import NasmithError, SpecError
from nasmith.jobs.defaults import resolve_job_defaults
from nasmith.jobs.local_job import LocalJob
from nasmith.jobs.validation import validate_job_spec
from nasmith.models.pyramid_network import Backbone
from nasmith.pyramid.backbone_weights import freeze_backbone
from nasmith.pyramid.defaults import list_settings_notes
from nasmith.schemas.data import Input
from nasmith.schemas.job import Hardware
from nasmith.schemas.job_spec import Augment, JobSpec
from nasmith.schemas.worker import PreparationResult
from nasmith.search.successive_halving import get_level_recipe
from tests.support.scenes import COLORS

SLOW_HARDWARE = Hardware(device="cpu", name="slow", bf16=False)


def test_augmented_boxes_match_their_objects(detection_job):
    factory = detection_job().create_trainer_factory()
    loader = factory.get_loader("train").view(None, Input((64, 96), (0, 0, 0), (1, 1, 1)))
    batches, box_count = loader.iterate_shuffled(12, Augment(flip=True, shift=0.2, zoom=0.5), seed=0), 0
    for images, targets in (next(batches) for _ in range(4)):
        for image, target in zip(images, targets, strict=True):
            for box, label in zip(target.boxes[~target.crowd], target.labels[~target.crowd], strict=True):
                color = torch.tensor(list(COLORS.values())[label])[:, None, None] / 255
                ys, xs = ((image - color).abs().amax(0) < 0.3).nonzero().T
                expected_box = torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])
                assert (expected_box - box).abs().max() < 1.5
                box_count += 1
    assert box_count > 50


def test_trials_reuse_cached_features(detection_job, monkeypatch):
    job = detection_job(proxy={"epochs": 25})
    encoding = job.space.parse("nas-fpn")
    metrics = job.create_trainer_factory().fit_level(encoding, 0).metrics
    assert metrics["ap50"] > 0.3
    monkeypatch.setattr(Backbone, "forward", None)
    assert job.create_trainer_factory().fit_level(encoding, 0).metrics == metrics
    assert (get_level_recipe(job.spec, 1).backbone, get_level_recipe(job.spec, 1).epochs) == ("cached", 40)


def test_cached_features_give_same_loss_as_frozen_backbone(detection_job):
    job = detection_job(proxy={"precision": "float32"})
    factory, encoding = job.create_trainer_factory(), job.space.parse("nas-fpn")
    cached, frozen = (
        factory.create_trainer(job.space, encoding, job.spec.proxy.model_copy(update={"backbone": mode}), 0)
        for mode in ("cached", "frozen")
    )
    cached.run(20)
    frozen.network.top.load_state_dict(cached.network.state_dict())
    losses = [factory.validate(trainer)["loss"] for trainer in (cached, frozen)]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


@pytest.mark.parametrize("mode", ["frozen", "trained"])
def test_final_training_updates_only_unfrozen_backbone_layers(detection_job, mode):
    job = detection_job(train="nas-fpn", final={"epochs": 1, "backbone": mode})
    trainer = job.create_trainer_factory().create_trainer(job.space, job.spec.train, job.spec.final, 0)
    trainer.run()
    pretrained_weights = job.space.load_weights(job.space.list_backbone_specs()[0])
    changed = {
        name
        for name, v in trainer.network.backbone.state_dict().items()
        if not v.equal(pretrained_weights[name])
    }
    assert {name.split(".")[1] for name in changed} == (
        {"layer2", "layer3", "layer4"} if mode == "trained" else set()
    )
    assert not any("bn" in name for name in changed)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_byobnet", "densenet121"])
def test_freeze_backbone_preserves_outputs_and_state_dict(name):
    backbone, images = Backbone(name, (45, 62), 3), torch.randn(2, 3, 45, 62)
    backbone(images)  # changes the running statistics from their initial values
    expected, weights = backbone.eval()(images), copy.deepcopy(backbone.state_dict())
    freeze_backbone(backbone, (45, 62), freeze_all=True)
    assert any("forward" in vars(module) for module in backbone.modules())
    torch.testing.assert_close(backbone(images), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(backbone.state_dict(), weights, atol=0, rtol=0)


def test_short_time_budget_lowers_resolution_unless_size_is_set(detection_job):
    job = detection_job()
    prepared = PreparationResult(
        data=job.dataset.summary.model_copy(update={"size": (640, 640)}), hardware=job.hardware
    )

    def resolve_backbone(time, **data):
        spec = validate_job_spec(JobSpec.parse({"data": {"path": "x", **data}, "budget": {"time": time}}))
        spec = resolve_job_defaults(spec, prepared.model_copy(update={"hardware": SLOW_HARDWARE}), 2)
        return spec.space.settings["resolution"], spec.final.backbone

    assert resolve_backbone("15m") == (0.5, "frozen")
    assert resolve_backbone("15m", size=640) == (None, "frozen")
    assert resolve_backbone("20h") == (1, "trained")


def test_large_dataset_subset_fits_cache_limit(detection_job):
    job = detection_job()
    data = job.dataset.summary.model_copy(deep=True, update={"size": (512, 512)})
    data.splits["train"].images = data.splits["val"].images = 100_000
    submitted = validate_job_spec(JobSpec.parse({"data": "x", "budget": {"time": "10h"}}))
    spec = resolve_job_defaults(submitted, PreparationResult(data=data, hardware=job.hardware), 2)
    bytes_per_image = 2 * (128 * 64**2 + 256 * 32**2 + 512 * 16**2)
    assert 3e9 < (spec.proxy.images + spec.proxy.val_images) * bytes_per_image <= 4e9
    assert (spec.space.name, spec.final.images) == ("nas_fpn", 100_000)
    assert "fixed subset" in list_settings_notes(spec, data)[0]


def test_unloadable_weights_raise_error(detection_job, monkeypatch, tmp_path):
    (tmp_path / "other.safetensors").write_bytes(b"no")
    with pytest.raises(NasmithError, match="does not contain weights of test_resnet"):
        detection_job(space={"weights": str(tmp_path / "other.safetensors")}).space.prefetch_weights()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert timm.get_pretrained_cfg("test_resnet").hf_hub_id
    with pytest.raises(NasmithError, match="neither cached nor downloadable"):
        detection_job(space={"weights": None}).space.prefetch_weights()


def test_nas_fpn_preset_trains_whole_network_from_scratch(scenes):
    data = {"path": str(scenes[0]), "size": 64}
    proxy = {"epochs": 8, "batch_size": 12, "warm_up_steps": 2, "augment": {"flip": False, "zoom": 0}}
    job = LocalJob(JobSpec.parse({"preset": "nas_fpn", "data": data, "space": {"width": 8}, "proxy": proxy}))
    assert (job.spec.agent.name, job.spec.proxy.backbone, job.space.pretrained) == ("ppo", "trained", False)
    factory = job.create_trainer_factory()
    trainer = factory.create_trainer(job.space, job.space.parse("nas-fpn"), job.spec.proxy, 0)
    initial_weights = copy.deepcopy(trainer.network.backbone.state_dict())
    trainer.run()
    losses = [loss for _, loss in trainer.curve]
    assert losses[-1] < 0.8 * losses[0]
    weights = trainer.network.backbone.state_dict()
    assert [name for name in weights if weights[name].equal(initial_weights[name])] == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward": {"metric": "accuracy"}}, "scored by ap or ap50"),
        (
            {"space": {"weights": None, "pretrained": False}, "proxy": {"backbone": "cached"}},
            "requires space.pretrained=true",
        ),
        ({"proxy": {"space": {"weights": "/other/weights.safetensors"}}}, "only be named under `space`"),
        ({"proxy": {"space": {"anchor_scale": 1}}}, "anchor_scale cannot be set"),
        ({"proxy": {"cache_gb": 1e-6}}, "cache_gb"),
    ],
)
def test_invalid_settings_are_rejected(detection_job, settings, message):
    with pytest.raises(SpecError, match=message):
        detection_job(**settings)
