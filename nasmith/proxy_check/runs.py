"""Trains a sample of architectures for several durations. Each run is saved, so a check can resume."""

import hashlib
import json
import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache, partial
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from nasmith.agents import Candidate
from nasmith.errors import SpecError, TrainingError
from nasmith.jobs.baselines import parse_design, select_baselines
from nasmith.jobs.local_job import LocalJob
from nasmith.jobs.sizing import get_search_constraints
from nasmith.schemas.job_spec import JobSpec, Plugin
from nasmith.search.loop import Search
from nasmith.search.profiling import get_or_profile_cost
from nasmith.search.reward import compute_reward
from nasmith.search.successive_halving import Calibration, ProxyResult
from nasmith.settings import Settings
from nasmith.space import Design, compute_digest
from nasmith.training.trainer_factory import TrainerFactory
from nasmith.utils.process import exit_with_parent

RESEEDED_COUNT = 8
"""How many architectures get a second proxy run with another seed."""
MAX_PROMOTED_COUNT = 8
"""The maximum number of level 1 runs on which the reward is calibrated."""


class Run(NamedTuple):
    reward: float
    metrics: dict[str, float]
    seconds: float

    def to_proxy_result(self, spec: JobSpec, candidate: Candidate) -> ProxyResult:
        return ProxyResult.from_metrics(spec.reward, self.reward, self.metrics, candidate.cost.params)


class Sample(NamedTuple):
    candidate: Candidate
    proxy: Run
    reference: Run
    reseeded: Run | None
    promoted: Run | None


class ProxyCheck:
    def __init__(self, spec: JobSpec, epochs: float) -> None:
        """Prepare the data of `spec`. `epochs` is the duration of a reference run."""
        if spec.limits.latency_ms:
            raise SpecError("limits.latency_ms needs the service, which measures it")
        spec, settings = spec.model_copy(update={"agent": Plugin(name="random")}), Settings.load()
        self._worker_count = 1 if torch.cuda.is_available() else settings.cpus or psutil.cpu_count() or 1
        self._job = job = LocalJob(spec, self._worker_count)
        self.spec, self._epochs = job.spec, epochs
        identity = job.spec.model_dump_json(), job.dataset.summary.fingerprint, epochs, version("nasmith")
        self.directory = (
            settings.ensure_directory("checks") / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        )
        self.directory.mkdir(exist_ok=True)

    def train_samples(self, count: int, log: Callable[[str], None]) -> tuple[list[Sample], float | None]:
        """Train `count` random architectures, and return them with the reference reward of the baseline.

        Those that fail are omitted, and reported to `log`. The baseline has the cost of the best one.
        """
        job, spec, spec_json = self._job, self.spec, self.spec.model_dump_json()
        limits = get_search_constraints(spec)
        search = Search(job.space, "random", seed=spec.seed, limits=limits, cost=job.get_cost)
        candidates = {candidate.key: candidate for candidate in islice(iter(search.ask, None), count)}
        designs = {
            key: Design(spec.space.name, spec.space.settings, c.encoding) for key, c in candidates.items()
        }
        pool = ProcessPoolExecutor(self._worker_count, multiprocessing.get_context("spawn"), exit_with_parent)

        def load_or_train(run_type: str, keys: Sequence[str]) -> dict[str, Run]:
            paths = {key: self.directory / f"{key}-{run_type}.json" for key in keys}
            train = partial(_train_and_save, spec_json, run_type, self._epochs)
            missing_keys = [key for key in keys if not paths[key].exists()]
            futures = [pool.submit(train, designs[key], paths[key]) for key in missing_keys]
            for number, future in enumerate(as_completed(futures), len(keys) - len(futures) + 1):
                log(f"{run_type} run {number} of {len(keys)}{future.result()}")
            return {key: Run(*json.loads(path.read_text())) for key, path in paths.items() if path.exists()}

        try:
            proxy, prior = load_or_train("short", list(candidates)), Calibration(spec)
            ranked = sorted(proxy, key=lambda key: -prior(proxy[key].to_proxy_result(spec, candidates[key])))
            promoted_count = min(MAX_PROMOTED_COUNT, len(proxy) // spec.halving.factor)
            promoted = load_or_train("promoted", ranked[:promoted_count]) if spec.halving.levels > 1 else {}
            reseeded = load_or_train("reseeded", list(proxy)[:RESEEDED_COUNT])
            references, baseline = load_or_train("reference", list(proxy)), None
            best_cost = (
                references and candidates[max(references, key=lambda key: references[key].reward)].cost
            )
            if best_cost and (baselines := select_baselines(job.job, job.space, best_cost)):
                design = next(iter(baselines.values()))
                designs[key := compute_digest(repr(design))] = design
                baseline = load_or_train("reference", [key]).get(key)
        finally:
            pool.shutdown(cancel_futures=True)
        samples = [
            Sample(candidates[key], proxy[key], reference, reseeded.get(key), promoted.get(key))
            for key, reference in references.items()
        ]
        return samples, baseline.reward if baseline else None


@cache
def _load_job(spec_json: str) -> tuple[LocalJob, TrainerFactory]:
    torch.set_num_threads(1)
    # The first optimizer imports much of torch, which must not count toward the duration of a run.
    torch.optim.AdamW([torch.zeros(1)])
    job = LocalJob(JobSpec.model_validate_json(spec_json))
    return job, job.create_trainer_factory()


def _train_and_save(spec_json: str, run_type: str, epochs: float, design: Design, path: Path) -> str:
    """Train `design` and write its `Run` to `path`. Return the failure as a log suffix, or else ""."""
    job, factory = _load_job(spec_json)
    space, encoding = parse_design(job.job, design)
    # The reference has a separate seed, so it shares neither initial weights nor batches with a proxy run.
    seed = job.spec.seed + {"reseeded": 1, "reference": 2}.get(run_type, 0)
    # On a CPU, wall time would let other load during the hours of a check distort the cost ratio.
    clock = time.process_time if job.hardware.device == "cpu" else time.perf_counter
    start = clock()
    try:
        if run_type == "reference":
            metrics = factory.fit(space, encoding, job.job.get_final_recipe(epochs), seed).metrics
        else:
            metrics = factory.fit_level(encoding, seed, int(run_type == "promoted")).metrics
    except TrainingError as error:
        return f" is omitted: {error}"
    seconds = clock() - start
    is_baseline = design.space != job.spec.space.name  # which need not define a density
    config = job.spec.reward.model_copy(update={"density_weight": 0} if is_baseline else {})
    reward = compute_reward(config, metrics, get_or_profile_cost(space, encoding).macs or 0, space, encoding)
    path.with_suffix(".part").write_text(json.dumps(Run(reward, metrics, seconds)))
    path.with_suffix(".part").replace(path)
    return ""
