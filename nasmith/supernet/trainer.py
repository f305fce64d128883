"""Creates a supernet's trainer, and extracts each task's network from the trained supernet."""

from collections.abc import Mapping
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from nasmith.export.latency import measure_latency
from nasmith.pyramid.mask_space import MaskSpace
from nasmith.schemas.cost import LatencyModel, Limits
from nasmith.schemas.resolved import ResolvedRecipe
from nasmith.schemas.supernet import MAX_STEPS, SupernetConfig
from nasmith.schemas.trial import SubnetResult
from nasmith.search.reward import compute_reward
from nasmith.space import Encoding
from nasmith.supernet.loader import MultiTaskLoader
from nasmith.supernet.mask_optimizer import MaskOptimizer
from nasmith.supernet.network import Supernet
from nasmith.supernet.objective import SupernetObjective
from nasmith.training.device import check_memory
from nasmith.training.trainer import Trainer
from nasmith.training.trainer_factory import NetworkTrainer, TrainerFactory
from nasmith.utils.heartbeat import Progress, ignore_progress

CALIBRATION_IMAGE_COUNT = 128


def create_supernet_trainer(factories: Mapping[str, TrainerFactory], seed: int) -> Trainer[SupernetObjective]:
    """Return a trainer at step 0. `factories` are by task name, on the same images."""
    first = next(iter(factories.values()))
    config = SupernetConfig.parse(first.job.spec.agent.settings)
    recipe = ResolvedRecipe.from_recipe(first.job.spec.proxy, epochs=1)
    torch.manual_seed(seed)
    networks, criteria, loaders = {}, {}, []
    for task, factory in factories.items():
        space, job = cast(MaskSpace[Any], factory.space), factory.job
        # Raises `LimitError` before training if even the empty mask exceeds the limits.
        space.select_mask(np.zeros(space.mask_shape), job.spec.limits, job.latency_model)
        model_spec = space.get_unpruned_spec(full_mask := np.ones(space.mask_shape, int))
        check_memory(model_spec.compute_cost(), recipe.batch_size, factory.hardware)
        networks[task], encoding = model_spec.build_network(), full_mask.tolist()
        space.initialize(networks[task], encoding)
        space.freeze(networks[task], encoding, recipe)
        criteria[task] = factory.create_criterion(space, encoding, recipe)
        loaders.append(factory.get_images(space, encoding, "train", recipe.images))
    groups = [{task: networks[task]} for task in networks] if config.algorithm == "single" else [networks]
    supernets, loader = nn.ModuleList(map(Supernet, groups)), MultiTaskLoader(loaders)
    block_macs = cast(MaskSpace[Any], first.space).compute_block_macs()
    masks = MaskOptimizer(len(networks), block_macs, config, seed)
    objective = SupernetObjective(criteria, masks, space.mask_shape)
    epochs = (config.steps or MAX_STEPS) / (len(loader) // recipe.batch_size)
    recipe = recipe.model_copy(update={"epochs": epochs})
    return Trainer(supernets, objective, lambda *_: loader, recipe, bf16=first.hardware.bf16, seed=seed)


def extract_subnets(
    trainer: Trainer[SupernetObjective],
    factories: Mapping[str, TrainerFactory],
    seed: int,
    progress: Progress = ignore_progress,
) -> tuple[list[SubnetResult], dict[str, Tensor]]:
    """Return each task's most probable subnet with its metrics, and all weights prefixed by `TASK.`."""
    results, weights = [], dict[str, Tensor]()
    for index, (task, factory) in enumerate(factories.items()):
        space, job = cast(MaskSpace[Any], factory.space), factory.job
        probabilities = trainer.objective.masks.probabilities[index].view(space.mask_shape).double().numpy()
        encoding = _select_measured_mask(space, probabilities, job.spec.limits, job.latency_model)
        subnet_trainer = factory.create_trainer(space, encoding, trainer.recipe, seed)
        trainer.network[index % len(trainer.network)].copy_weights(task, subnet_trainer.network)
        _recalibrate_batch_norms(subnet_trainer)
        metrics, cost = factory.validate(subnet_trainer, lambda _: progress(1)), space.cost(encoding)
        reward = compute_reward(job.spec.reward, metrics, cost.macs or 0, space, encoding)
        fields = {"encoding": encoding, "key": space.key(encoding), "params": cost.params, "macs": cost.macs}
        results.append(SubnetResult(task=task, reward=reward, metrics=metrics, **fields))
        weights |= subnet_trainer.network.state_dict(prefix=f"{task}.")
    return results, weights


def _select_measured_mask(
    space: MaskSpace[Any], probabilities: Any, limits: Limits, model: LatencyModel | None
) -> Encoding:
    """Return the most probable mask within `limits`, removing blocks until its measured latency fits."""
    encoding, max_ms = space.select_mask(probabilities, limits, model), limits.latency_ms
    while max_ms and model and measure_latency(space, encoding, limits.device, max_ms, model) > max_ms:
        estimated_ms = model.estimate_latency(space.cost(encoding)).latency_ms or 0
        stricter_limits = limits.model_copy(update={"latency_ms": 0.999 * estimated_ms})
        encoding = space.select_mask(probabilities, stricter_limits, model.model_copy(update={"error": 0}))
    return encoding


def _recalibrate_batch_norms(trainer: NetworkTrainer) -> None:
    """Recompute the running statistics, because the supernet's are an average over all masks."""
    network, batch_size = trainer.network, trainer.batch_size
    batches = trainer.train_loader.iterate_shuffled(batch_size, trainer.recipe.augment, seed=0)
    inputs = [images for images, _ in islice(batches, max(1, CALIBRATION_IMAGE_COUNT // batch_size))]
    if network.backbone.freeze_batch_norm:
        network, inputs = network.top, [[torch.no_grad()(network.backbone)(images)] for images in inputs]
    update_bn(inputs, network)
