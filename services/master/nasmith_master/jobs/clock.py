"""The rate at which each job spends its time budget on a shared pool."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from nasmith.schemas.job import Device


class WorkerUsage(NamedTuple):
    """One job's use of the workers of one device type."""

    device: Device
    held_count: int
    """Workers that run its trials or its one-worker stage."""
    usable_count: int
    """Workers that it would use if it were alone on the pool."""


def compute_clock_rates(usages: Sequence[WorkerUsage]) -> list[float]:
    """Return the budget seconds that each job spends per wall-clock second, from 0 to 1.

    The only job on a device type has rate 1, also between trials. Jobs that compete for workers have rate
    `held_count / usable_count`, so none is charged for another's trials or for loading another's data.
    """
    job_counts = Counter(usage.device for usage in usages if usage.held_count or usage.usable_count)
    return [
        min(1.0, held_count / usable_count if job_counts[device] > 1 else 1.0) if usable_count else 0.0
        for device, held_count, usable_count in usages
    ]
