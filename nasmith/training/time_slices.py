"""Trains in slices of bounded duration, against a deadline."""

import math
import time
from collections.abc import Callable
from typing import Any

from nasmith.training.trainer import Trainer
from nasmith.utils.heartbeat import Progress

CHUNK_SECONDS = 0.25
"""The interval at which the clock is read."""


def train_slice(
    trainer: Trainer[Any],
    seconds: float,
    deadline: float,
    progress: Progress,
    estimate_finalization: Callable[[float], float],
) -> bool:
    """Train for up to `seconds`, and return whether training is complete.

    If training would end after `deadline`, on the monotonic clock, the schedule is fitted to end there.
    `estimate_finalization` maps the seconds of one step to the seconds needed after the last step.
    """
    slice_end = time.monotonic() + seconds
    trainer.run(trainer.step + 1, progress)  # not timed, because the first step may compile kernels
    start, first_step, chunk_steps = time.monotonic(), trainer.step, 1
    while trainer.step < trainer.total_steps:
        trainer.run(trainer.step + chunk_steps, progress)
        now = time.monotonic()
        step_seconds = (now - start) / (trainer.step - first_step)
        chunk_steps = math.ceil(CHUNK_SECONDS / step_seconds)
        if math.isfinite(deadline) and now >= min(start + 8 * CHUNK_SECONDS, slice_end, deadline):
            remaining_steps = (deadline - now - estimate_finalization(step_seconds)) / step_seconds
            trainer.total_steps = min(trainer.planned_steps, trainer.step + max(0, int(remaining_steps)))
        elif math.isfinite(deadline) and first_step == 1:
            # The first steps are slow, so this estimate only scales the warm-up and cannot end training.
            remaining_steps = 2 * chunk_steps + (deadline - now) / step_seconds
            trainer.total_steps = min(trainer.planned_steps, trainer.step + int(remaining_steps))
        if now >= slice_end:
            break
    return trainer.step == trainer.total_steps
