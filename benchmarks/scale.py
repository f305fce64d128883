"""The master under many workers that train nothing, and then with all their trials stored.

The workers ask and tell without a pause. Meanwhile one client streams the job's events, and the job, its best
trials and a page of trials are each fetched five times per second. All clients run on the master's machine.
"""

import argparse
import asyncio
import json
import re
import statistics
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from random import Random
from typing import Any

import aiohttp
import httpx
import psutil

from nasmith.client.user import Client
from nasmith.launcher.service import Service
from nasmith.settings import Settings
from nasmith.utils.login_tokens import create_login_link
from tests.support.browser import CHROMIUM, open_browser
from tests.support.postgres import start_postgresql

POLL_SECONDS = 0.2
ROUTES = (
    *(
        f"/v1/jobs/{{job}}{end}"
        for end in ("", "/best", "/trials?cursor={middle}", "/pareto", "/report", "/trials.csv")
    ),
    *(f"/v1/trials/{{job}}-{{middle}}{end}" for end in ("", "/diagram.svg")),
    *("/v1/jobs", "/metrics", "/", "/trials/{job}-{middle}"),
)
LONGEST_STALL_SCRIPT = """async () => {
  let longest = 0;
  for (let last = performance.now(), end = last + 6000; last < end; last = performance.now()) {
    await new Promise(done => setTimeout(done));
    longest = Math.max(longest, performance.now() - last);
  }
  return longest;
}"""


async def generate_load(
    url: str, headers: dict[str, str], job: str, trial_count: int, worker_count: int
) -> dict[str, Any]:
    """Complete `trial_count` trials of `job` from `worker_count` clients, and return the throughput."""
    statuses, tell_times, rng = Counter[int](), list[float](), Random(0)
    connector, no_timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(url, headers=headers, connector=connector, timeout=no_timeout) as http:

        async def send_request(method: str, path: str, body: Any = None) -> bytes:
            async with http.request(method, path, json=body) as response:
                statuses[response.status] += 1
                return await response.read()

        async def run_worker() -> None:
            while len(tell_times) < trial_count and (
                leased := await send_request("POST", f"/v1/jobs/{job}/ask")
            ):
                trial = json.loads(leased)
                result = {"lease": trial["lease"], "reward": rng.random(), "metrics": {"loss": rng.random()}}
                await send_request("POST", f"/v1/trials/{trial['id']}/tell", result)
                tell_times.append(time.monotonic())

        async def poll_route(path: str) -> None:
            while True:
                page = path.format(rng.randint(0, len(tell_times)))
                await asyncio.gather(
                    send_request("GET", f"/v1/jobs/{job}{page}"), asyncio.sleep(POLL_SECONDS)
                )

        async def stream_events() -> None:
            async with http.get(f"/v1/jobs/{job}/events") as response:
                async for _ in response.content.iter_any():
                    pass

        readers = map(
            asyncio.create_task, [stream_events(), *map(poll_route, ("", "/best", "/trials?cursor={}"))]
        )
        reader_tasks, started = list(readers), time.monotonic()
        await asyncio.gather(*(run_worker() for _ in range(worker_count)))
        for task in reader_tasks:
            task.result() if task.done() else task.cancel()
    tenth = len(tell_times) // 10
    return {
        "trials": len(tell_times),
        "trials_a_second": round(len(tell_times) / (tell_times[-1] - started)),
        "in_the_last_tenth": round(tenth / (tell_times[-1] - tell_times[-1 - tenth])),
        "statuses": statuses,
    }


def time_route(http: httpx.Client, path: str) -> dict[str, float]:
    times: list[float] = []
    while len(times) < 30 and sum(times) < 2000:
        times.append(1000 * http.get(path).raise_for_status().elapsed.total_seconds())
    return {"median": round(statistics.median(times), 1), "slowest": round(max(times), 1)}


def time_job_page(url: str, token: str, job: str) -> dict[str, Any]:
    """Return the milliseconds to open the page of `job`, and the longest main-thread stall after that."""
    with open_browser(url) as (page, errors):
        page.goto(create_login_link(url, token))
        times = []
        for order in ("", "?sort=params", "?sort=reward&start=5000"):
            started = time.perf_counter()
            page.goto(f"{url}/jobs/{job}{order}")
            page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
            times.append(round(1000 * (time.perf_counter() - started)))
        stall = page.evaluate(LONGEST_STALL_SCRIPT)
        assert not errors, errors
    return {"open_ms": times, "longest_stall_ms": round(stall)}


def get_master_process() -> psutil.Process:
    return next(child for child in psutil.Process().children() if "nasmith_master" in child.cmdline())


def get_peak_megabytes() -> int:
    status = Path(f"/proc/{get_master_process().pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 // 10**6


def run_benchmark(settings: Settings, url: str, trial_count: int, worker_count: int) -> dict[str, Any]:
    client, headers = Client(url, settings.get_token()), {"Authorization": f"Bearer {settings.get_token()}"}
    spec = {
        "trainer": "external",
        "space": "nsc",
        "agent": "random",
        "budget": {"trials": 2 * trial_count + worker_count},
    }
    job = client.submit(spec).id
    report = asyncio.run(generate_load(url, headers, job, trial_count, worker_count))
    assert client.get_job(job).trials == {"completed": report["trials"]}
    with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=None) as http:
        paths = {route: route.format(job=job, middle=trial_count // 2) for route in ROUTES}
        report["routes_ms"] = {route: time_route(http, path) for route, path in paths.items()}
    report["job_page"] = time_job_page(url, settings.get_token(), job) if CHROMIUM else None
    report["peak_mb"] = get_peak_megabytes()
    get_master_process().kill()
    killed_at = time.monotonic()
    client.get_job(job)
    report["restart_s"] = round(time.monotonic() - killed_at, 1)
    assert client.ask(job)
    report["restart_to_next_trial_s"] = round(time.monotonic() - killed_at, 1)
    return {**report, "peak_after_restart_mb": get_peak_megabytes()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", choices=["sqlite", "postgresql"], default="sqlite")
    parser.add_argument("--trials", type=int, default=120_000)
    parser.add_argument("--workers", type=int, default=256)
    args = parser.parse_args()
    with ExitStack() as stack:
        database = stack.enter_context(start_postgresql()) if args.database == "postgresql" else None
        settings = Settings(
            home=Path(stack.enter_context(tempfile.TemporaryDirectory())), database_url=database
        )
        stack.callback((service := Service(settings, workers=False)).stop)
        print(json.dumps(run_benchmark(settings, service.url, args.trials, args.workers)))


if __name__ == "__main__":
    main()
