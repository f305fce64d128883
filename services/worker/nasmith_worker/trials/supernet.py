"""One slice of a supernet's search. The last slice extracts each task's network."""

from nasmith.jobs.sizing import get_search_seconds
from nasmith.supernet.trainer import CALIBRATION_IMAGE_COUNT, create_supernet_trainer, extract_subnets
from nasmith.utils.tensors import serialize_tensors
from nasmith_worker.trials.context import TrialContext, TrialResult


def run_supernet_slice(context: TrialContext) -> TrialResult | None:
    client, factories, trial, progress = context
    trainer, sent_count = create_supernet_trainer(factories, trial.seed), 0

    def report_snapshots(fraction: float) -> None:
        nonlocal sent_count
        progress(fraction)
        if sent_count < (sent_count := len(trainer.objective.history)):
            client.send_heartbeat(trial, fraction, trainer.objective.get_probabilities())

    # Extraction only runs forward passes, and each costs about a third of a training step.
    step_count = (
        len(factories) * (CALIBRATION_IMAGE_COUNT + trainer.recipe.val_images) / 3 / trainer.batch_size
    )
    context = context._replace(progress=report_snapshots)
    budget_seconds = get_search_seconds(context.job.spec)
    if not context.run_slice(trainer, budget_seconds, lambda step_seconds: step_count * step_seconds):
        return None
    subnets, weights = extract_subnets(trainer, factories, trial.seed, progress)
    client.put_file(trial, "weights", serialize_tensors(weights))
    return TrialResult(found=subnets, curve=trainer.get_rounded_curve())
