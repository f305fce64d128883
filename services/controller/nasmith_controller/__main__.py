"""The controller's process. `nasmith serve` and `nasmith controller` start it."""

import argparse
import logging
import os
import threading
from collections import Counter
from contextlib import ExitStack

from nasmith.errors import NasmithError
from nasmith.utils import logs
from nasmith.utils.process import block_sigint, stop_on_parent_exit


def main() -> None:
    block_sigint()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dashboard", action="store_true")
    parser.add_argument("--ray", help="the head of a cluster to join, in place of starting a private Ray")
    args = parser.parse_args()
    stop_event = threading.Event()
    stop_on_parent_exit(stop_event.set)
    logs.configure_logging("controller")
    # Threads may still be inside Ray calls, which do not survive the interpreter's normal exit.
    try:
        run_controller(stop_event, args.ray, args.dashboard)
    except Exception as error:
        needs_traceback = bool(error.__cause__) or not isinstance(error, NasmithError)
        logging.getLogger("nasmith_controller").error("%s", error, exc_info=needs_traceback)
        os._exit(1)
    os._exit(0)


def run_controller(stop_event: threading.Event, head_address: str | None, dashboard: bool) -> None:
    """Join the Ray cluster at `head_address`, or start a private one, and run until `stop_event` is set."""
    from nasmith.client.worker import WorkerClient
    from nasmith.launcher.ray_node import start_node, wait_for_head
    from nasmith.quiet_ray import quiet_ray
    from nasmith.settings import Settings

    settings = Settings.load()
    assert settings.url
    with ExitStack() as stack:
        options = stack.enter_context(quiet_ray(settings.ensure_directory("ray"), head_address))
        if head_address:
            # A driver can only talk to Ray through a node on the same machine.
            wait_for_head(head_address)
            stack.callback(start_node(settings.model_copy(update={"cpus": 0, "gpus": 0}), options).stop)
        import ray
        import torch

        from nasmith.search.profiling import profile_network
        from nasmith.space import make_space
        from nasmith_controller.controller import Controller
        from nasmith_controller.pool import Pool

        torch.set_num_threads(1)
        if not head_address:
            gpu_count = torch.cuda.device_count() if settings.gpus is None else settings.gpus
            options |= {"num_cpus": settings.cpus, "num_gpus": gpu_count, "include_dashboard": dashboard}
        context = ray.init(**options, log_to_driver=False, logging_level=logging.ERROR)
        url = f"http://{context.dashboard_url}" if context.dashboard_url and not head_address else None
        pool = Pool(settings.url, settings.get_token(), settings.trials_per_gpu, url)
        pool.sync_nodes()
        initial_slots = [] if head_address else pool.slots
        for slot in initial_slots:
            slot.start_actor()
        space = make_space("nsc")
        profile_network(space, space.parse("residual"))  # triggers torch's lazy imports
        for slot in initial_slots:
            if not stop_event.is_set():
                slot.wait_until_ready()
        if not stop_event.is_set():
            client = WorkerClient(settings.url, settings.get_token())
            Controller(client, pool, stop_event, settings.idle_seconds if head_address else None).run()
        if head_address:
            pool.request_workers(Counter())  # a request outlives the driver that made it
        ray.shutdown()


if __name__ == "__main__":
    main()
