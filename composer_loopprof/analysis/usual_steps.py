"""Which of a stream's steps are start-up, and which are the usual ones that conclusions rest on."""

from typing import TYPE_CHECKING

import numpy as np

from ..store.schema import BETWEEN_STEPS

if TYPE_CHECKING:
    from .streams import Stream

START_UP_STEPS = 3


def start_up_rows(stream: "Stream") -> np.ndarray:
    """Marks each attempt's first steps, and as many more as stay slow, with all that comes before them."""
    is_start_up = np.zeros(len(stream.rows), bool)
    for rows in stream.attempts():
        steps = np.flatnonzero(stream.is_step[rows])
        seconds = stream.times.seconds[rows][steps]
        count = min(START_UP_STEPS, (len(seconds) + 2) // 4)
        is_slow = seconds[count : len(seconds) // 5] > 2 * np.median(seconds)
        count += int(np.append(is_slow, False).argmin())
        is_start_up[rows][: steps[count - 1] + 1 if count else steps[0]] = True
    return is_start_up


def usual_steps(stream: "Stream") -> np.ndarray:
    """Marks the steps after start-up. Those that compile, fail or are traced count only if no others do."""
    is_usual = stream.is_step & ~stream.is_start_up
    conditions = [~stream.has_compiled, ~stream.is_traced, ~_failed_step(stream)]
    if stream.is_on_device:
        # A cycle ends by emptying the GPU's queue, so nothing covers the next step's start.
        conditions += [stream.has_device_time, ~stream.follows_traced]
    for condition in conditions:
        if (is_usual & condition).any():
            is_usual &= condition
    return is_usual


def _failed_step(stream: "Stream") -> np.ndarray:
    """Marks the step in which the job failed. It was cut short, or spent its time on failing."""
    record = stream.record
    if record.attempts[-1].has_finished or not record.newest_events("failed"):
        return np.zeros(len(stream.rows), bool)
    last_step = np.flatnonzero(record.rows["flags"] & BETWEEN_STEPS == 0)[-1:]
    return np.isin(stream.positions, last_step)
