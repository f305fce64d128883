"""The pool of long-lived workers: on each node, one Ray actor per GPU fraction or per CPU core."""

import math
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import ray
from ray.autoscaler.sdk import request_resources
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nasmith.errors import UnavailableError
from nasmith.schemas.job import Device, Job
from nasmith.schemas.trial import LeasedTrial
from nasmith.schemas.worker import PoolInfo
from nasmith_worker.worker import Worker

WORKER_MEMORY_BYTES = 1.5e9
"""A worker's typical memory use. A node with less per core gets fewer workers, each with more threads."""
START_TIMEOUT_SECONDS = 60
"""A worker that takes longer to start is not counted in the pool's size."""


class Placement(NamedTuple):
    worker_count: int
    cpus_per_worker: float
    gpus_per_worker: float


def compute_placement(resources: Mapping[str, float], trials_per_gpu: int) -> Placement:
    """Divide one node's Ray `resources` among workers, with at most `trials_per_gpu` on each GPU."""
    cpu_count, gpu_count = int(resources.get("CPU", 0)), int(resources.get("GPU", 0))
    if not cpu_count:
        return Placement(0, 0, 0)
    max_count = max(1, int(min(cpu_count, resources.get("memory", math.inf) / WORKER_MEMORY_BYTES)))
    if not gpu_count:
        return Placement(max_count, cpu_count // max_count, 0)
    # Launching a small network's kernels saturates a core, so a GPU gets at most one worker per core.
    workers_per_gpu = max(1, min(trials_per_gpu, max_count // gpu_count))
    count = gpu_count * workers_per_gpu
    return Placement(count, min(1, _round_down(cpu_count / count)), _round_down(1 / workers_per_gpu))


def _round_down(fraction: float) -> float:
    return math.floor(fraction * 10_000) / 10_000  # the resolution of Ray's resources


class _Actor(Worker):
    def get_gpu_ids(self) -> list[Any]:
        return list(ray.get_gpu_ids())


class WorkerLostError(Exception):
    """The worker died, raised an unhandled exception, or is temporarily unavailable."""


class Slot:
    """One worker's resources on a node, with or without a running actor. Its methods are not thread-safe."""

    def __init__(self, node: Mapping[str, Any], placement: Placement, url: str, token: str) -> None:
        _, cpus, gpus = placement
        self.node_id, self._address = node["NodeID"], node["NodeManagerAddress"]
        self.device: Device = "cuda" if gpus else "cpu"
        self.is_node_alive = True
        affinity = NodeAffinitySchedulingStrategy(self.node_id, soft=False)
        options = {"num_cpus": cpus, "num_gpus": gpus, "scheduling_strategy": affinity}
        self._actor_class: Any = ray.remote(_Actor).options(**options)
        self._actor_arguments = url, token, max(1, int(cpus)), gpus > 0
        self._actor: Any = None
        self._start_deadline = math.inf
        """Finite only while the actor is starting."""
        self._last_error: str | None = None

    @property
    def has_actor(self) -> bool:
        return self._actor is not None

    @property
    def problem(self) -> str | None:
        """Why the worker is unusable, or None if it is usable."""
        if time.monotonic() > self._start_deadline:
            return f"on {self._address}, Ray has not started the worker; other work may hold the node"
        return self._last_error and f"on {self._address}, {self._last_error}"

    def start_actor(self) -> None:
        """Start the actor if there is none, without waiting for it."""
        if not self.has_actor:
            self._actor = self._actor_class.remote(*self._actor_arguments)
            self._start_deadline = time.monotonic() + START_TIMEOUT_SECONDS

    def stop_actor(self) -> None:
        """Kill the actor, which returns its resources to Ray."""
        actor, self._actor, self._start_deadline = self._actor, None, math.inf
        if actor:
            ray.kill(actor)

    def wait_until_ready(self) -> None:
        """Start the actor if needed, block until it responds, and set `gpu_ids`."""
        self.start_actor()
        is_starting = self._start_deadline < math.inf
        try:
            self.gpu_ids = self._call_actor(self._actor.get_gpu_ids, None)
        except WorkerLostError as error:
            self._last_error = str(error) if is_starting else None
            raise
        self._start_deadline, self._last_error = math.inf, None

    def load_job(self, job: Job) -> None:
        self._call_actor(self._actor.load_job, None, job)

    def run_trial(self, job: Job, trial: LeasedTrial, worker_count: int) -> None:
        name = f"{job.name} ({job.id}) trial {trial.number}"
        self._call_actor(self._actor.run_trial, name, job, trial, worker_count)

    def run_stage(self, job: Job) -> None:
        self._call_actor(self._actor.run_stage, f"{job.name} ({job.id}) {job.state}", job)

    def _call_actor(self, method: Any, task_name: str | None, *args: object) -> Any:
        """Call the actor's `method` and wait for its result. `task_name` labels it in Ray's dashboard."""
        options = {"name": task_name} if task_name else {"enable_task_events": False}
        try:
            return ray.get(method.options(**options).remote(*args))
        except ray.exceptions.RayError as error:
            cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else None
            if isinstance(cause, UnavailableError):
                self._last_error = str(cause)
                raise WorkerLostError(self._last_error) from error
            self.stop_actor()
            if isinstance(error, ray.exceptions.OutOfMemoryError):
                raise WorkerLostError("out of memory: Ray killed the worker to free node memory") from error
            if cause:
                raise WorkerLostError(f"the worker failed: {cause!r}") from error
            last_line = str(error).strip().splitlines()[-1][:300]
            raise WorkerLostError(f"the worker died, perhaps out of memory ({last_line})") from error


class Pool:
    """The slots of all live nodes."""

    def __init__(self, url: str, token: str, trials_per_gpu: int, dashboard_url: str | None = None) -> None:
        """`url` and `token` are passed to the workers, which use them to reach the master."""
        self._master = url, token
        self._trials_per_gpu, self._dashboard_url = trials_per_gpu, dashboard_url
        self.slots: list[Slot] = []
        self._requested_bundles: list[dict[str, float]] | None = None

    def sync_nodes(self) -> list[Slot]:
        """Remove the slots of dead nodes, add slots for new nodes, and return the added ones."""
        live_nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        if ray.get_runtime_context().get_node_id() not in live_nodes:
            raise UnavailableError("the controller's Ray node has died")
        for slot in self.slots:
            slot.is_node_alive = slot.node_id in live_nodes
        known_ids, new_slots = {slot.node_id for slot in self.slots}, []
        for node_id, node in live_nodes.items():
            if node_id not in known_ids:
                placement = compute_placement(node["Resources"], self._trials_per_gpu)
                new_slots += [Slot(node, placement, *self._master) for _ in range(placement.worker_count)]
        self.slots = [slot for slot in self.slots if slot.is_node_alive] + new_slots
        return new_slots

    def get_info(self) -> PoolInfo:
        slots = self.slots
        usable_slots = [slot for slot in slots if not slot.problem]
        gpu_worker_count = sum(slot.device == "cuda" for slot in usable_slots)
        problems = (slot.problem for slot in slots)
        return PoolInfo(
            workers=len(usable_slots),
            gpu_workers=gpu_worker_count,
            device="cuda" if gpu_worker_count else "cpu",
            nodes=len({slot.node_id for slot in usable_slots}),
            dashboard=self._dashboard_url,
            problem=next(filter(None, problems), None) if slots else "the Ray cluster has no node with CPUs",
        )

    def request_workers(self, demand: Counter[Device]) -> None:
        """Request from the autoscaler the resources for `demand`, the worker count by device type."""
        gpu_count = math.ceil(demand["cuda"] / self._trials_per_gpu)
        bundles = [{"GPU": 1.0}] * gpu_count + [{"CPU": 1.0}] * demand["cpu"]
        if bundles != self._requested_bundles:
            request_resources(bundles=bundles)
            self._requested_bundles = bundles
