"""Run by test_cluster.py: one search on the compose file's services, while nodes join and disconnect."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

from benchmarks.chaos import SEARCH
from tests.support.namespace_cluster import NamespaceCluster, enter_namespaces, wait_until


def get_resource_demand(cluster):
    """Return the resources requested from the autoscaler, counted by name."""
    code = (
        "from ray._raylet import GcsClient;"
        "from ray._private.ray_constants import AUTOSCALER_RESOURCE_REQUEST_CHANNEL as key;"
        "print((GcsClient(address='head:6379').internal_kv_get(key) or b'[]').decode())"
    )
    env = {**os.environ, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": cluster.secrets["auth_token"]}
    output = subprocess.check_output([sys.executable, "-c", code], env={**env, "GRPC_DNS_RESOLVER": "native"})
    return Counter(name for bundle in json.loads(output) for name in bundle)


def main(output_directory, data):
    enter_namespaces()
    cluster, report = NamespaceCluster(output_directory, settings={"NASMITH_IDLE_SECONDS": "5"}), {}
    client, (first, second) = cluster.client, cluster.workers

    def wait_for_status(job, substring):
        return wait_until(lambda: substring in (status := client.get_job(job).status or "") and status)

    def get_final_progress(job):
        return [trial.progress for trial in client.list_final_trials(job) if trial.progress]

    def disconnect_if_training(host):
        if not cluster.processes(host, "trial"):
            return False
        cluster.set_link_state(host, "down")
        return cluster.processes(host, "trial") or cluster.set_link_state(host, "up")

    cluster.start("master", "head", "controller")
    wait_until(client.get_status)
    spec = {**SEARCH, "data": str(data), "budget": {"trials": 12}}
    job = client.submit({**spec, "final": {"epochs": 30, "slice": 1.5, "baselines": "none"}}).id
    report["without_nodes"] = wait_for_status(job, "a worker")
    report["demand"] = wait_until(lambda: "CPU" in (demand := get_resource_demand(cluster)) and demand)
    report["elapsed_without_nodes"] = client.get_job(job).elapsed
    shutil.rmtree(data)

    cluster.start(first, second)
    wait_until(lambda: client.get_status().pool.workers == 2)
    report["pool"] = client.get_status().pool.model_dump()
    gpu_job = client.submit({**spec, "data": client.get_job(job).spec.data.path, "gpu": True}).id
    report["without_gpu"] = wait_for_status(gpu_job, "GPU")
    report["gpu_demand"] = wait_until(lambda: "GPU" in (demand := get_resource_demand(cluster)) and demand)
    client.cancel_job(gpu_job)

    wait_until(lambda: get_final_progress(job) > [0.3])
    host = wait_until(lambda: next(filter(disconnect_if_training, cluster.workers), None))
    progress_values = []
    wait_until(lambda: progress_values.extend(get_final_progress(job)) or client.get_job(job).finished)
    finished_job = client.get_job(job)
    report |= {
        "job": finished_job.model_dump(mode="json"),
        "min_progress_after_disconnect": min(progress_values),
    }
    report["files"] = [path.name for path in client.export(job, output_directory / "model")]
    report["cached"] = [
        len(list(cluster.disk(host).glob("nasmith/cache/prepared/*/images*"))) for host in cluster.workers
    ]
    wait_until(lambda: client.get_status().pool.nodes == 1)
    connected_host = first if host == second else second
    report["went_idle"] = wait_until(
        lambda: (
            not cluster.processes(connected_host, "ray::_Actor") and "CPU" not in get_resource_demand(cluster)
        )
    )
    report["sent_outside"] = cluster.count_external_packets()
    (output_directory / "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
