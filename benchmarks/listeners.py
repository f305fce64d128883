"""The master's CPU time for an ask and a tell, with and without event listeners on another, idle job."""

import argparse
import asyncio
import json
import tempfile
import time
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

import aiohttp

from benchmarks.scale import get_master_process
from nasmith.client.user import Client
from nasmith.launcher.service import Service
from nasmith.settings import Settings

SPEC = {"trainer": "external", "space": "nsc", "agent": "random", "budget": {"trials": 10**6}}


def measure_trials(client: Client, trial_count: int) -> dict[str, float]:
    """Return the mean milliseconds of the master's CPU time, and of wall time, for one ask and tell."""
    job, process = client.submit(SPEC).id, get_master_process()
    client.ask(job)  # builds the agent
    cpu_start, wall_start = sum(process.cpu_times()[:2]), time.monotonic()
    for _ in range(trial_count):
        trial = client.ask(job)
        assert trial
        client.tell(trial, 1.0)
    seconds = {"cpu_ms": sum(process.cpu_times()[:2]) - cpu_start, "wall_ms": time.monotonic() - wall_start}
    return {name: round(1000 * value / trial_count, 1) for name, value in seconds.items()}


async def measure_with_listeners(
    url: str, token: str, listener_count: int, trial_count: int
) -> dict[str, float]:
    headers, connector = {"Authorization": f"Bearer {token}"}, aiohttp.TCPConnector(limit=0)
    async with AsyncExitStack() as stack:
        client = stack.enter_context(Client(url, token))
        http = await stack.enter_async_context(
            aiohttp.ClientSession(url, headers=headers, connector=connector)
        )
        idle_job = client.submit(SPEC).id
        for _ in range(listener_count):
            await stack.enter_async_context(http.get(f"/v1/jobs/{idle_job}/events"))
        return await asyncio.to_thread(measure_trials, client, trial_count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--listeners", type=int, nargs="+", default=[0, 200])
    parser.add_argument("--trials", type=int, default=300)
    args = parser.parse_args()
    with ExitStack() as stack:
        settings = Settings(home=Path(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.callback((service := Service(settings, workers=False)).stop)
        for count in args.listeners:
            row = asyncio.run(measure_with_listeners(service.url, settings.get_token(), count, args.trials))
            print(json.dumps({"listeners": count, **row}))


if __name__ == "__main__":
    main()
