"""Searched necks against manually designed ones, at equal multiply-adds and training. Runs are saved.

The first search sets the baselines' backbone, input size, stacks and head depth, and every neck's recipe and
multiply-add limit. Each neck gets the largest width within that limit. The backbone is frozen, so one forward
pass serves all the necks of a seed, which must therefore have the same backbone.
"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from scipy import stats

from nasmith.data.prepare import prepare
from nasmith.export import latency
from nasmith.pyramid.space import NeckSpace
from nasmith.schemas.job import Job
from nasmith.schemas.resolved import ResolvedJob
from nasmith.settings import Settings
from nasmith.space import Encoding, create_job_space, make_space
from nasmith.training import device
from nasmith.training.trainer_factory import TrainerFactory
from nasmith.utils.units import format_count

IFPN_ENCODING = {"form": "pyramid", "blocks": 1, "solver": "broyden", "steps": 4, "tolerance": 0.03}
BASELINES: dict[str, tuple[str, dict[str, Any], Encoding]] = {
    "FPN": ("handmade_neck", {"stacks": 1}, "fpn"),
    "PANet": ("handmade_neck", {"stacks": 1}, "panet"),
    "NAS-FPN": ("nas_fpn", {}, "nas-fpn"),
    "BiFPN": ("bifpn", {"fusion": "fast"}, "bifpn"),
    "i-FPN": ("ifpn", {"stacks": 1}, IFPN_ENCODING),
}


def _load_search(path: Path) -> tuple[Job, Encoding]:
    output = json.loads(path.read_bytes())
    return Job.model_validate(output["job"]), output["best"][0]["encoding"]


def create_necks(searches: list[Path]) -> tuple[Job, dict[str, tuple[Any, Encoding]]]:
    """Return the first search's job, and each neck's space and encoding by label.

    The label of a searched neck is the stem of its file in `searches`.
    """
    job, winner = _load_search(searches[0])
    job_space = cast(NeckSpace[Any], create_job_space(job.spec, job.problem))
    shared = job_space.get_settings(winner).model_dump(include=set(job_space.get_shared_settings()))
    max_macs = job_space.cost(winner).macs
    designs = {
        path.stem: (other.spec.space.name, other.spec.space.settings, encoding)
        for path, (other, encoding) in zip(searches, map(_load_search, searches), strict=True)
    }
    designs |= {
        label: (name, shared | overrides, name_or_encoding)
        for label, (name, overrides, name_or_encoding) in BASELINES.items()
    }
    necks: dict[str, tuple[Any, Encoding]] = {}
    for label, (name, settings, name_or_encoding) in designs.items():
        for width in range(256, 7, -2):
            space = make_space(name, {**settings, "width": width}, job.problem)
            if (space.cost(encoding := space.parse(name_or_encoding)).macs or 0) <= (max_macs or 0):
                necks[label] = space, encoding
                break
    return job, necks


def train_necks(searches: list[Path], epochs: float, output_directory: Path, seed: int) -> dict[str, Any]:
    """Train each neck that has no saved result for `seed`, and return all test metrics by label."""
    torch.set_num_threads(1)
    device.retain_freed_memory()
    (job, necks), path = create_necks(searches), output_directory / f"{seed}.json"
    results: dict[str, Any] = json.loads(path.read_bytes()) if path.exists() else {}
    if not (necks := {label: neck for label, neck in necks.items() if label not in results}):
        return results
    assert job.spec.data
    dataset = prepare(job.spec.data, cache=Settings.load().ensure_directory("cache"))
    factory = TrainerFactory(ResolvedJob.from_job(job), dataset, device.detect_hardware())
    recipe = job.spec.final.model_copy(update={"epochs": epochs, "backbone": "frozen"})
    trainers: dict[str, Any] = {
        label: factory.create_trainer(*neck, recipe, seed) for label, neck in necks.items()
    }
    first = next(iter(trainers.values()))
    backbone = first.network.backbone.forward
    last_call: list[Any] = [torch.empty(0), None]

    def forward_with_cache(images: torch.Tensor) -> Any:
        if not torch.equal(images, last_call[0]):
            last_call[:] = images, backbone(images)
        return last_call[1]

    for trainer in trainers.values():
        trainer.network.backbone.forward = forward_with_cache
    for step in range(first.total_steps):
        for trainer in trainers.values():
            trainer.run(step + 1)
    for label, trainer in trainers.items():
        results[label] = factory.evaluate_test(trainer, *necks[label]).metrics
    path.write_text(json.dumps(results))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("searches", type=Path, nargs="+", help="Outputs of `nasmith search --json`.")
    parser.add_argument("--out", type=Path, required=True, help="A directory for only this comparison.")
    parser.add_argument(
        "--lead", help="The neck that the others are paired with. Default: the last searched."
    )
    parser.add_argument("--epochs", type=float, default=6)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--no-latency", action="store_true", help="Timing needs an idle machine.")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(len(args.seeds), multiprocessing.get_context("spawn")) as pool:
        runs = list(pool.map(partial(train_necks, args.searches, args.epochs, args.out), args.seeds))
    job, necks = create_necks(args.searches)
    scores = {label: 100 * np.array([run[label][job.spec.reward.metric] for run in runs]) for label in necks}
    reference = args.lead or args.searches[-1].stem
    print(f"| Neck | Width | Test score | Lead of {reference} | Parameters | Multiply-adds | Latency |")
    for label, (space, encoding) in necks.items():
        cost, neck_scores, difference = space.cost(encoding), scores[label], ""
        if label != reference and len(runs) > 1:
            low, high = stats.ttest_rel(scores[reference], neck_scores).confidence_interval()
            difference = f"{(scores[reference] - neck_scores).mean():+.1f} ({low:+.1f} to {high:+.1f})"
        score_text = f"{neck_scores.mean():.1f} ({neck_scores.min():.1f} to {neck_scores.max():.1f})"
        latency_text = "" if args.no_latency else f"{latency.measure_latency(space, encoding, 'cpu'):.0f} ms"
        print(
            f"| {label} | {space.config.width} | {score_text} "
            f"| {difference} | {format_count(cost.params)} | {format_count(cost.macs)} | {latency_text} |"
        )


if __name__ == "__main__":
    main()
