"""One worker's memory over many short trials, each of a different network."""

import argparse
import statistics
import tempfile
from pathlib import Path

import psutil

import nasmith
from nasmith.schemas.trial import Trial
from nasmith.settings import Settings

JOB = {
    "data": {"name": "digits"},
    "space": "nsc",
    "agent": "random",
    "proxy": {
        "images": 32,
        "epochs": 1,
        "val_images": 20,
        "batch_size": 16,
        "space": {"width": 8, "repeats": 1},
    },
    "halving": {"levels": 1},
    "final": False,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trial_count, megabytes, worker = parser.parse_args().trials, list[float](), None
    with (
        tempfile.TemporaryDirectory() as home,
        nasmith.connect(settings=Settings(home=Path(home), cpus=1)) as client,
    ):
        for event in client.watch(client.submit({**JOB, "budget": {"trials": trial_count}}).id):
            if isinstance(event, Trial):
                assert event.state == "completed" and not event.lost_leases, event
                children = psutil.Process().children(recursive=True)
                worker = worker or max(
                    (child for child in children if child.name().startswith("ray::")),
                    key=lambda child: child.memory_info().rss,
                )
                megabytes.append(worker.memory_info().rss / 1e6)
    decile_size = trial_count // 10
    print(
        "median MB in each tenth:",
        *(
            round(statistics.median(megabytes[i : i + decile_size]))
            for i in range(0, trial_count, decile_size)
        ),
    )


if __name__ == "__main__":
    main()
