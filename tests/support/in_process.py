"""Runs a job with the real worker in this process, against a real master and without Ray."""

from nasmith.client.worker import WorkerClient
from nasmith.schemas.job import WORKER_STAGES
from nasmith.schemas.worker import Poll, PoolInfo
from nasmith.settings import derive_worker_token
from nasmith_worker.worker import Worker


def run_job(client, token, spec, **options):
    """Submit `spec` and return the finished job. `options` are passed to `finish_job`."""
    return finish_job(client, token, client.submit(spec), **options)


def finish_job(client, token, job, *, use_gpu=False, before_slice=lambda trial: None):
    """Run `job` to its end and return it. `before_slice` is called with each leased trial."""
    worker = Worker(client.url, derive_worker_token(token), thread_count=1, use_gpu=use_gpu)
    controller = WorkerClient(client.url, derive_worker_token(token))
    device = worker.get_hardware().device
    pool = PoolInfo(workers=1, gpu_workers=int(device == "cuda"), device=device, nodes=1)
    while controller.poll_jobs(Poll(pool=pool)) and not (job := client.get_job(job.id)).finished:
        if job.state in WORKER_STAGES:
            worker.run_stage(job)
        elif trial := client.ask(job.id):
            before_slice(trial)
            worker.run_trial(job, trial)
    return job
