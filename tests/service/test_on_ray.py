import json
import pickle
import subprocess
import sys
import threading
from datetime import UTC, datetime
from pathlib import Path

import pytest

from nasmith.schemas.job import Job
from nasmith.schemas.job_spec import JobSpec
from nasmith.schemas.worker import PollResponse, PoolInfo
from nasmith.space import make_space
from nasmith.tune import AgentSearcher
from nasmith_controller.node_lock import WeightedSemaphore
from nasmith_controller.pool import compute_placement
from nasmith_controller.scheduler import FairShareScheduler


@pytest.fixture(scope="module")
def report(tmp_path_factory, digits):
    home = tmp_path_factory.mktemp("ray")
    command = [sys.executable, "-m", "tests.service.on_ray", home, digits]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    return json.loads((home / "report.json").read_text())


@pytest.mark.cluster
def test_workers_spread_evenly_over_logical_gpus(report):
    assert report["gpus"] == [0, 0, 1, 1]


@pytest.mark.cluster
def test_agent_and_proxy_run_under_tuner_with_asha(report):
    trials = report["tune"]
    assert len({trial["key"] for trial in trials}) == 12
    assert all(trial["params"] <= 500_000 and 0 <= trial["reward"] <= 1 for trial in trials)
    lengths = {trial["training_iteration"] for trial in trials}
    assert 4 in lengths and min(lengths) < 4


def test_searcher_minimizes_restores_and_finishes(tmp_path):
    space = make_space("choices", {"decisions": {name: list(range(4)) for name in "abc"}})
    searcher, losses = AgentSearcher(space, metric="loss", mode="min"), []
    while (config := searcher.suggest(str(len(losses)))) != searcher.FINISHED:
        if len(losses) == 5:
            searcher.save(tmp_path / "state")
            searcher = AgentSearcher(space, metric="loss", mode="min")
            searcher.restore(tmp_path / "state")
        if len(losses) == 8:
            searcher = pickle.loads(pickle.dumps(searcher))
        losses.append(sum(config["encoding"].values()))
        searcher.on_trial_complete(str(len(losses) - 1), {"loss": losses[-1]})
    assert len(losses) == 64 and sum(losses[:32]) < 0.8 * sum(losses[32:])


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ({"CPU": 8, "memory": 64e9}, (8, 1, 0)),
        ({"CPU": 16, "memory": 6e9}, (4, 4, 0)),
        ({"CPU": 16, "GPU": 2, "memory": 64e9}, (8, 1, 0.25)),
        ({"CPU": 3, "GPU": 1, "memory": 64e9}, (3, 1, 0.3333)),
        ({"CPU": 2, "GPU": 4, "memory": 64e9}, (4, 0.5, 1)),
    ],
)
def test_worker_placement_fits_node_resources(resources, expected):
    assert compute_placement(resources, trials_per_gpu=4) == expected


def test_weighted_semaphore_never_exceeds_its_capacity():
    semaphore, held_counts, snapshots = WeightedSemaphore(4), [], []

    def hold_units(count):
        for _ in range(50):
            with semaphore.acquire(count):
                held_counts.append(count)
                threading.Event().wait(0.0005)
                snapshots.append(list(held_counts))
                held_counts.remove(count)

    threads = [threading.Thread(target=hold_units, args=[count]) for count in (1, 1, 2, 4, 4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert max(map(sum, snapshots)) == 4 and any(len(snapshot) > 1 for snapshot in snapshots)


@pytest.mark.parametrize(
    ("budget", "state", "pending_count", "job_count", "expected"),
    [
        ({"time": 60}, "training", 1, 1, 8),
        ({"time": 60}, "training", 2, 1, 4),
        ({"time": 60}, "training", 1, 3, 2),
        ({"time": 60}, "running", 1, 1, 1),
        ({"trials": 5}, "training", 1, 1, 1),
    ],
)
def test_final_models_divide_their_jobs_share_of_a_node(budget, state, pending_count, job_count, expected):
    spec = JobSpec.parse({"data": "set", "budget": budget})
    job = Job(
        id="a",
        name="a",
        state=state,
        spec=spec,
        created_at=datetime.now(UTC),
        trials={"queued": pending_count},
    )
    (scheduler := FairShareScheduler()).update_jobs(PollResponse(version="1", jobs=[job] * job_count))
    assert scheduler.get_node_share(job, PoolInfo(workers=8, nodes=1), 8) == expected
