"""Run by test_on_ray.py in a process of its own, because Ray's environment must be set before its import."""

import json
import sys
from pathlib import Path

from nasmith.quiet_ray import quiet_ray
from tests.support.service import FAST_PROXY


def get_gpu_assignments():
    from nasmith_controller.pool import Pool

    (pool := Pool("http://127.0.0.1:1", "unused", trials_per_gpu=2)).sync_nodes()
    for slot in (slots := pool.slots):
        slot.start_actor()
    for slot in slots:
        slot.wait_until_ready()
    for slot in slots:
        slot.stop_actor()
    return sorted(int(gpu) for slot in slots for gpu in slot.gpu_ids)


def run_tuner(home, data):
    from ray import tune
    from ray.tune.schedulers import ASHAScheduler

    from nasmith.tune import AgentSearcher, proxy_trainable

    job = {
        "data": data,
        "space": {"name": "nsc", "max_layers": 6},
        "proxy": {**FAST_PROXY, "images": 256, "val_images": 60},
    }
    space, trainable = proxy_trainable(job, reports=4)
    config = tune.TuneConfig(
        metric="loss",
        mode="min",
        search_alg=AgentSearcher(space, "surrogate", limits={"params": "500k"}),
        scheduler=ASHAScheduler(max_t=4, reduction_factor=2),
        num_samples=12,
        max_concurrent_trials=2,
        reuse_actors=True,
    )
    run_config = tune.RunConfig(storage_path=str(home / "tune"), verbose=0)
    results = tune.Tuner(trainable, tune_config=config, run_config=run_config).fit()
    fields = ("training_iteration", "params", "reward")
    return [
        {"key": space.key(r.config["encoding"]), **{name: r.metrics[name] for name in fields}}
        for r in results
    ]


def main(home, data):
    home = Path(home)
    with quiet_ray(home / "ray") as ray_options:
        import ray

        ray.init(**ray_options, num_cpus=4, num_gpus=2, include_dashboard=False, log_to_driver=False)
        (home / "report.json").write_text(
            json.dumps({"gpus": get_gpu_assignments(), "tune": run_tuner(home, data)})
        )
        ray.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
