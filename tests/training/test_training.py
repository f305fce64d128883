import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nasmith.data.loaders import ImageLoader
from nasmith.data.transforms import Warp
from nasmith.errors import TrainingError, TrialCancelledError
from nasmith.jobs.local_job import LocalJob
from nasmith.schemas.data import Input
from nasmith.schemas.job_spec import Augment, JobSpec
from nasmith.tasks.classification.criterion import ClassificationCriterion
from nasmith.training.optimizers import _orthogonalize
from nasmith.training.trainer import get_lr_multiplier
from tests.support.criteria import create_context

CPU = torch.device("cpu")


def create_job(path, **settings):
    return LocalJob(
        JobSpec.parse({"data": (path and str(path)) or {"name": "digits"}, "agent": "random", **settings})
    )


def train_and_validate(job, seed=0, progress=lambda _: None):
    return (
        job.create_trainer_factory().fit_level(job.space.parse("residual"), seed, progress=progress).metrics
    )


def create_tiny_job(digits, **proxy):
    return create_job(digits, proxy={"images": 64, "epochs": 2, "space": {"width": 4, "repeats": 1}, **proxy})


def load_first_images(digits, count):
    return ImageLoader(create_job(digits).dataset, "train", CPU).view(count, Input((32, 32)))


def test_default_recipe_learns_digits():
    assert (
        train_and_validate(create_job(None, space="nsc", proxy={"epochs": 1, "val_images": 300}))["accuracy"]
        > 0.4
    )


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "sgd"])
def test_optimizer_updates_every_parameter(digits, optimizer):
    job = create_tiny_job(digits, optimizer=optimizer)
    factory, encoding = job.create_trainer_factory(), job.space.parse("block-qnn-s")
    trainer = factory.create_trainer(factory.proxy_space, encoding, job.spec.proxy, 0)
    initial_values = [p.detach().clone() for p in trainer.network.parameters()]
    trainer.run()
    assert not any(map(torch.equal, initial_values, trainer.network.parameters()))


def test_seed_determines_metrics(digits):
    job = create_tiny_job(digits)
    assert train_and_validate(job, 1) == train_and_validate(job, 1) != train_and_validate(job, 2)


def test_divergence_raises_training_error(digits):
    with pytest.raises(TrainingError, match="NaN"):
        train_and_validate(create_tiny_job(digits, optimizer="sgd", lr=1e30))


@pytest.mark.parametrize(("width", "message"), [(1024, "parameters, over the limit"), (8, "out of memory")])
def test_oversized_network_is_rejected_before_build(digits, monkeypatch, width, message):
    job = create_job(digits, proxy={"space": {"width": width, "repeats": 16}})
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=10**9))
    widest = [[1, 4, 0, 0, 0], *([i, 1, 5, 1, 0] for i in range(2, 23)), [23, 7, 0, 0, 0]]
    with pytest.raises(TrainingError, match=message):
        job.create_trainer_factory().fit_level(widest, 0)


def test_progress_callback_can_cancel_training(digits):
    fractions = []

    def progress(fraction):
        fractions.append(fraction)
        if fraction >= 0.5:
            raise TrialCancelledError

    with pytest.raises(TrialCancelledError):
        train_and_validate(create_tiny_job(digits), progress=progress)
    assert fractions == sorted(fractions) and fractions[-1] == 0.5


def test_first_epoch_below_chance_restarts_with_lower_lr(digits, monkeypatch):
    job = create_tiny_job(digits, restarts=3)
    factory, trainers = job.create_trainer_factory(), []
    monkeypatch.setattr(factory, "validate", lambda *_: {"accuracy": 0.05})
    create = factory.create_trainer
    monkeypatch.setattr(
        factory, "create_trainer", lambda *args: trainers.append(create(*args)) or trainers[-1]
    )
    factory.fit_level(job.space.parse("residual"), 0)
    assert [trainer.recipe.lr / 0.02 for trainer in trainers] == pytest.approx([1, 0.4, 0.16, 0.064])
    assert trainers[-1].step == trainers[-1].total_steps


def test_blockqnn_preset_matches_paper_recipe(digits):
    spec = create_job(digits, preset="blockqnn", agent="q_learning").spec
    recipe = spec.proxy
    assert (recipe.epochs, recipe.batch_size, recipe.images, recipe.space) == (12, 256, 480, {})
    assert (recipe.optimizer, recipe.weight_decay, recipe.augment.flip) == ("adamw", 0, False)
    rates = [recipe.lr * get_lr_multiplier(recipe, epoch * 10, 10, 120) for epoch in (0, 4, 5, 9, 10)]
    assert rates == pytest.approx([1e-3, 1e-3, 2e-4, 2e-4, 4e-5])
    assert spec.budget.trials == 11_392


def test_short_time_budget_shortens_trials():
    long, short = (
        create_job(None, space={"name": "stages", "width": 32}, budget={"time": time}).spec.proxy
        for time in ("1h", "30s")
    )
    assert short.images * short.epochs < long.images * long.epochs / 2


def test_imbalanced_classes_select_balanced_accuracy(digits, tmp_path):
    for name, count in (("0", 57), ("1", 3)):
        (tmp_path / name).mkdir()
        for file in sorted((digits / name).iterdir())[:count]:
            shutil.copy(file, tmp_path / name)
    assert create_job(tmp_path).spec.reward.metric == "balanced_accuracy"
    assert create_job(digits).spec.reward.metric == "accuracy"


def test_metrics_of_majority_class_predictor():
    labels = torch.tensor([0] * 95 + [1] * 5)
    criterion = ClassificationCriterion(create_context(3, "balanced_accuracy", labels=labels.numpy()))
    metrics = criterion.evaluate([(torch.tensor([[9.0, 0, 0]]).expand(100, 3), labels)])
    assert (metrics["accuracy"], metrics["balanced_accuracy"]) == (0.95, 0.5)


def test_balanced_loss_is_minimal_for_uniform_logits():
    labels, logits = torch.tensor([0] * 95 + [1] * 5), torch.zeros(2, requires_grad=True)
    ClassificationCriterion(create_context(2, "balanced_accuracy", labels=labels.numpy())).compute_loss(
        logits.expand(100, 2), labels
    ).backward()
    assert logits.grad.abs().max() < 1e-6


def test_augmented_images_are_shifted_and_mirrored_copies(digits):
    loader = load_first_images(digits, 8)
    originals, labels = next(loader.iterate_in_order(8))
    assert len(set(labels.tolist())) == 8
    padded = np.pad(originals.numpy(), [(0, 0), (0, 0), (4, 4), (4, 4)], "reflect")
    transforms, stream = set(), loader.iterate_shuffled(8, Augment(flip=True, shift=0.125), seed=0)
    for images, targets in (next(stream) for _ in range(4)):
        assert images.is_contiguous(memory_format=torch.channels_last)
        for image, target in zip(images.numpy(), targets.tolist(), strict=True):
            source = padded[labels.tolist().index(target)]
            matches = {
                (y, x, direction)
                for y, x in np.ndindex(9, 9)
                for direction in (1, -1)
                if np.array_equal(source[:, y : y + 32, x : x + 32][..., ::direction], image)
            }
            assert matches
            transforms |= matches
    assert len(transforms) > 16 and {direction for *_, direction in transforms} == {1, -1}


def test_cutout_zeroes_one_square(digits):
    images, _ = next(load_first_images(digits, 32).iterate_shuffled(32, Augment(cutout=0.25), 0))
    zero_counts = (images == 0).all(1).sum((1, 2))
    assert zero_counts.min() > 0 and zero_counts.max() <= 64


@pytest.mark.parametrize("shape", [(2, 8, 72), (2, 32, 8)])
def test_muon_orthogonalization_equalizes_singular_values(shape):
    torch.manual_seed(0)
    skewed = torch.randn(shape) * torch.linspace(0.1, 1, shape[1])[:, None] * 1e-3
    values = torch.linalg.svdvals(_orthogonalize(skewed))
    assert values.min() > 0.6 and values.max() < 1.3


def test_random_crops_stay_inside_the_image_and_keep_the_minimum_area():
    warp = Warp.sample(torch.arange(500) % 2 == 0, Augment(crop=0.7), torch.Generator().manual_seed(0))
    areas = 1 / warp.scale.abs().prod(1)
    assert 0.3 <= areas.min() < 0.33 and 0.9 < areas.max() <= 1
    assert (warp.shift.abs() <= warp.scale.abs() - 1 + 1e-6).all()
    assert warp.apply_to_images(torch.ones(500, 3, 40, 40), (16, 16)).min() > 0.9
