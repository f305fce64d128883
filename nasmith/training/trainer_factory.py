"""Creates and evaluates the trainers of one job, which share its loaded data."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from nasmith.data.dataset import Dataset
from nasmith.data.loaders import ImageLoader
from nasmith.errors import TrainingError
from nasmith.models.necks.solver_metrics import add_solver_metrics
from nasmith.schemas.job import Hardware
from nasmith.schemas.job_spec import Recipe
from nasmith.schemas.resolved import ResolvedJob, ResolvedRecipe
from nasmith.schemas.results import Exit, TestSplitResult
from nasmith.search.successive_halving import get_level_recipe
from nasmith.space import Encoding, Space, create_job_space
from nasmith.tasks.criterion import Criterion, CriterionContext
from nasmith.training.device import check_memory
from nasmith.training.feature_cache import FeatureLoader, load_feature_maps
from nasmith.training.initializers import InheritedWeights
from nasmith.training.linear_probe import run_linear_probe
from nasmith.training.objectives import SupervisedObjective
from nasmith.training.trainer import LoaderProvider, Trainer
from nasmith.utils.heartbeat import Progress, ignore_progress

NetworkTrainer = Trainer[SupervisedObjective]
RESTART_LR_FACTOR = 0.4


@contextmanager
def translate_oom_errors() -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise TrainingError(f"out of memory: {error}") from error


class FitResult(NamedTuple):
    metrics: dict[str, float]
    curve: list[tuple[float, float]]
    weights: dict[str, torch.Tensor]
    """Keyed by their names in the complete network. A linear probe has none."""


class TrainerFactory:
    def __init__(self, job: ResolvedJob, dataset: Dataset, hardware: Hardware) -> None:
        """`job` and `dataset` are the views for one task. `hardware` describes this process's device."""
        self.job, self.dataset, self.hardware = job, dataset, hardware
        self.space = create_job_space(job.spec, job.problem)
        self.proxy_space = create_job_space(job.spec, job.problem, proxy=True)
        device = torch.device(hardware.device)
        self.get_loader = cache(lambda split: self.space.task.create_loader(dataset, split, device))
        self._cache: dict[Any, Any] = {}

    def create_trainer(
        self,
        space: Space[Any],
        encoding: Encoding,
        recipe: Recipe,
        seed: int,
        progress: Progress = ignore_progress,
        inherited: InheritedWeights | None = None,
    ) -> NetworkTrainer:
        """Return a trainer at step 0. With `inherited`, it trains for the remaining epochs of `recipe`."""
        recipe = ResolvedRecipe.from_recipe(recipe)
        if inherited and inherited.sample_count:
            recipe = recipe.model_copy(
                update={"epochs": recipe.epochs - inherited.sample_count / recipe.images}
            )
            seed += round(inherited.sample_count)  # otherwise the first batches would repeat
        check_memory(space.cost(encoding), recipe.batch_size, self.hardware)
        torch.manual_seed(seed)
        get_loader: LoaderProvider = partial(self.get_images, space, encoding)
        if recipe.backbone == "cached":
            network = space.split_backbone(encoding).build_top()
            if inherited:
                inherited.initialize(nn.ModuleDict({"top": network}), encoding)
            get_loader = partial(self._get_features, space, encoding, progress)
        else:
            network = space.build(encoding)
            space.initialize(network, encoding)
            if inherited:
                inherited.initialize(network, encoding)
            space.freeze(network, encoding, recipe)
        objective = SupervisedObjective(self.create_criterion(space, encoding, recipe))
        return Trainer(network, objective, get_loader, recipe, bf16=self.hardware.bf16, seed=seed)

    def create_criterion(self, space: Space[Any], encoding: Encoding, recipe: ResolvedRecipe) -> Criterion:
        context = CriterionContext(self.dataset, self.hardware.device, recipe, self.job.metric, self._cache)
        return space.create_criterion(encoding, context)

    def get_images(self, space: Space[Any], encoding: Encoding, split: str, count: int | None) -> ImageLoader:
        """Return the first `count` images of `split`, or all, with the input spec of `encoding`."""
        return self.get_loader(split).view(count, space.get_input_spec(encoding))

    def validate(self, trainer: NetworkTrainer, progress: Progress = ignore_progress) -> dict[str, float]:
        """Return the validation metrics. Raises `TrainingError` if they are not finite."""

        def evaluate() -> dict[str, float]:
            outputs = trainer.iterate_outputs(trainer.get_loader("val", trainer.recipe.val_images), progress)
            metrics = trainer.objective.criterion.evaluate(outputs)
            if not all(map(math.isfinite, metrics.values())):
                raise TrainingError("training diverged: the network's outputs are NaN or infinite")
            return metrics

        return add_solver_metrics(trainer.network, evaluate)

    def evaluate_test(
        self,
        trainer: NetworkTrainer,
        space: Space[Any],
        encoding: Encoding,
        progress: Progress = ignore_progress,
    ) -> TestSplitResult:
        """Return the float32 scores on the held-out split, for the network and each of its exits."""
        held_out, criterion = (
            trainer.get_loader(self.dataset.summary.held_out_split, None),
            trainer.objective.criterion,
        )
        iterate_outputs = partial(trainer.iterate_outputs, held_out, progress, exact=True)
        result = criterion.evaluate_test(iterate_outputs(), trainer.step / trainer.epoch_steps)
        costs, exits = space.get_exit_costs(encoding), []
        for stacks, cost in costs.items():
            is_last = stacks == max(costs)
            metrics = result.metrics if is_last else criterion.evaluate(iterate_outputs(stacks=stacks))
            exits.append(Exit(stacks=stacks, params=cost.params, macs=cost.macs, test_metrics=metrics))
        statistics = result.spread and result.spread.model_copy(update={"exits": exits})
        return result.model_copy(update={"spread": statistics})

    def fit_level(
        self,
        encoding: Encoding,
        seed: int,
        level: int = 0,
        progress: Progress = ignore_progress,
        inherited: InheritedWeights | None = None,
    ) -> FitResult:
        """Train and validate a search trial at the successive halving `level`."""
        space, recipe = self.space if level else self.proxy_space, get_level_recipe(self.job.spec, level)
        if level == 0 and self.job.spec.proxy.method == "probe":
            with translate_oom_errors():
                return FitResult(
                    run_linear_probe(self.create_trainer(space, encoding, recipe, seed), progress), [], {}
                )
        return self.fit(space, encoding, recipe, seed, progress, inherited)

    def fit(
        self,
        space: Space[Any],
        encoding: Encoding,
        recipe: Recipe,
        seed: int,
        progress: Progress = ignore_progress,
        inherited: InheritedWeights | None = None,
    ) -> FitResult:
        """Train with `recipe`, including its restarts, and validate. Raises `TrainingError`."""
        with translate_oom_errors():
            trainer = self.create_trainer(space, encoding, recipe, seed, progress, inherited)
            for _ in range(0 if inherited else recipe.restarts):
                if self._train_first_epoch(trainer, progress):
                    break
                recipe = recipe.model_copy(update={"lr": trainer.recipe.lr * RESTART_LR_FACTOR})
                trainer = self.create_trainer(space, encoding, recipe, seed)
            trainer.run(progress=progress)
            weights = trainer.network.state_dict(prefix="top." if recipe.backbone == "cached" else "")
            return FitResult(self.validate(trainer, progress), trainer.get_rounded_curve(), weights)

    def _train_first_epoch(self, trainer: NetworkTrainer, progress: Progress) -> bool:
        """Train for one epoch, and return whether the network is then above chance."""
        try:
            trainer.run(trainer.epoch_steps, progress)
            return trainer.objective.criterion.is_above_chance(self.validate(trainer, progress))
        except TrainingError:
            return False

    def _get_features(
        self, space: Space[Any], encoding: Encoding, progress: Progress, split: str, count: int | None
    ) -> FeatureLoader:
        """Return a loader like that of `get_images`, whose inputs are the cached backbone feature maps."""
        parts, proxy, bf16 = space.split_backbone(encoding), self.job.spec.proxy, self.hardware.bf16
        if (key := (parts.key, split)) not in self._cache:
            max_count = proxy.images if split == "train" else proxy.val_images
            images = self.get_images(space, encoding, split, max_count)
            identity = self.dataset.summary.fingerprint, split
            self._cache[key] = load_feature_maps(parts, images, identity, bf16, lambda: progress(0))
        dtype = torch.bfloat16 if bf16 and proxy.precision == "auto" else torch.float32
        return FeatureLoader(self._cache[key], self.get_images(space, encoding, split, count), dtype)
