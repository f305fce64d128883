"""One slice of final training. The last slice tests and exports the model."""

from functools import partial
from typing import Any

from nasmith.export.archive import ExportContext, create_archive
from nasmith.export.previews import create_prediction_previews
from nasmith.jobs.final_plan import estimate_finalization_seconds
from nasmith.jobs.final_rounds import get_epoch_limit
from nasmith.jobs.views import create_trial_space
from nasmith.models.necks.solver_metrics import measure_fixed_point_distance
from nasmith.schemas.job_spec import Reward
from nasmith.schemas.worker import SAMPLES_ADAPTER
from nasmith.search.reward import compute_reward
from nasmith.utils.tensors import serialize_tensors
from nasmith_worker.trials.context import TrialContext, TrialResult
from nasmith_worker.trials.weights import find_better_trial, load_parent_weights


def run_final_slice(context: TrialContext) -> TrialResult | None:
    client, trial, factory, job = context.client, context.trial, context.factory, context.job
    spec, space, is_winner = job.spec, create_trial_space(job, trial), trial.role == "winner"
    recipe = job.get_final_recipe(trial.epochs or get_epoch_limit(spec, factory.space))
    inherited = load_parent_weights(context, recipe)
    trainer = factory.create_trainer(space, trial.encoding, recipe, trial.seed, inherited=inherited)
    exit_count = len(space.get_exit_costs(trial.encoding))
    estimate = partial(estimate_finalization_seconds, factory, trainer, exit_count)
    if not context.run_slice(trainer, None if trial.role == "extra" else spec.budget.time, estimate):
        return None

    metrics, curve, source = factory.validate(trainer, context.progress), trainer.get_rounded_curve(), None
    # The inherited epochs are counted in whole steps, so that equal plans give equal totals.
    inherited_steps = max(1, round(recipe.epochs * trainer.epoch_steps)) - trainer.planned_steps
    epochs = (inherited_steps + trainer.step) / trainer.epoch_steps
    if trial.round == "comparison":
        client.put_file(trial, "weights", serialize_tensors(trainer.network.state_dict()))
    elif is_winner and (better_trial := find_better_trial(context, job.get_score(metrics))):
        source, space, trainer, metrics = better_trial
        trial = source.apply_to(trial)
    test = factory.evaluate_test(trainer, space, trial.encoding, lambda _: context.progress(1))
    test = test.model_copy(update={"epochs": source.epochs if source else epochs})
    metadata: dict[str, Any] = {
        "job": job.id,
        "label": trial.label,
        "space": (trial.space or spec.space).model_dump(mode="json"),
        "params": trial.params,
        "macs": trial.macs,
        "seed": trial.seed,
        "recipe": trainer.recipe.model_dump(mode="json") | ({} if source else {"epochs": test.epochs}),
        **({"weights_from_trial": source.trial} if source else {}),
        "scores": {"val": metrics, job.data.held_out_split: test.metrics},
        **measure_fixed_point_distance(
            trainer.network, next(trainer.get_loader("val", 4).iterate_in_order(4))[0]
        ),
    }
    if test.spread and test.spread.exits:
        metadata["exits"] = [exit_result.model_dump() for exit_result in test.spread.exits]
    export = ExportContext(
        space, trial.encoding, trainer.network, trainer.train_loader.input, job.data, metadata
    )
    archive = create_archive(export)
    client.put_file(trial, "export", archive)
    client.put_file(
        trial, "samples", SAMPLES_ADAPTER.dump_json(create_prediction_previews(factory.dataset, archive))
    )
    # A baseline comes from another space, where the job's cost terms may have no meaning.
    reward_config = spec.reward if is_winner else Reward(metric=spec.reward.metric, scale=spec.reward.scale)
    reward = compute_reward(reward_config, metrics, trial.macs or 0, space, trial.encoding)
    metrics = test.metrics if job.data.model_labelled_by else metrics
    return TrialResult(reward=reward, metrics=metrics, curve=curve, test=test, weights_source=source)
