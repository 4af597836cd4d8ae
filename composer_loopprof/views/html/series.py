"""Long series, cut down to a size that a browser draws at once. A group is stood for by its extreme."""

import math
from typing import Any

import numpy as np

from ...analysis.ranks import RankSteps
from ...analysis.streams import Stream
from ...phases import PHASES
from ...store.schema import COUNTERS, HELD_BYTES

MAX_STEP_GROUPS = 20_000
MAX_SAMPLE_GROUPS = 2_000
MAX_HEAT_ROWS = 128
MAX_HEAT_COLUMNS = 500
# A rank this late, as a share of a step, is drawn at full colour. Mere jitter then stays pale.
_NOTABLY_LATE = 0.2
_LATEST_RANKS = 5
_HELD = {("memory/cuda", "allocated_gb"): HELD_BYTES["cuda"], ("memory/process", "rss_gb"): HELD_BYTES["cpu"]}


def step_series(stream: Stream, steps_in_cycles: list[int]) -> dict[str, Any] | None:
    """Gives the steps' times in microseconds. An entry is the slowest of `size` neighbouring steps."""
    rows = np.flatnonzero(stream.is_step)
    if not len(rows):
        return None
    size = _group_size(len(rows), MAX_STEP_GROUPS)
    seconds, numbers = stream.times.seconds[rows], stream.numbers[rows]
    slowest = rows[_largest_of_each(seconds, size)]
    # An evaluator counts from 0 in each pass, and a resumed run repeats some steps.
    is_consecutive = bool((np.diff(numbers) == 1).all())
    is_traced = stream.is_traced[rows] | (is_consecutive and np.isin(numbers, steps_in_cycles))
    starts = np.arange(0, len(rows), size)
    phases = _microseconds(stream.times.phases[slowest])
    return {
        "count": len(rows),
        "size": size,
        "first": numbers[0] if is_consecutive else None,
        "step": stream.numbers[slowest],
        "epoch": stream.epochs[slowest],
        "traced": np.maximum.reduceat(is_traced, starts).astype(np.uint8),
        "total": _microseconds(np.add.reduceat(seconds, starts)),
        "phases": {name: column for name, column in zip(PHASES, phases.T, strict=True) if column.any()},
    }


def counter_series(stream: Stream) -> dict[str, Any]:
    """The samples that were taken during the stream, placed on the axis of its steps."""
    samples, starts = stream.record.counters, stream.rows["start"]
    row = np.maximum(0, np.searchsorted(starts, samples["time"], "right") - 1)
    progress = (samples["time"] - starts[row]) / np.maximum(stream.host.seconds[row], 1e-9)
    steps_before = np.cumsum(stream.is_step) - stream.is_step
    places = steps_before[row] + progress * stream.is_step[row]
    is_during = (progress >= 0) & (progress <= 1)
    series = {}
    for index, counter in enumerate(COUNTERS):
        chosen = np.flatnonzero(is_during & (samples["counter"] == index))
        x, y = places[chosen], samples["value"][chosen].astype(np.float64)
        if counter in _HELD and (held := stream.quantity(_HELD[counter])) is not None:
            # A short run has few samples, but memory is also read at the ends of steps.
            rows = stream.rows_with(_HELD[counter])
            x, y = np.r_[x, (steps_before + stream.is_step)[rows]], np.r_[y, held[rows] / 1e9]
            x, y = np.sort(x), y[np.argsort(x, kind="stable")]
        if len(x):
            size = _group_size(len(y), MAX_SAMPLE_GROUPS)
            kept = np.union1d(_largest_of_each(y, size), _largest_of_each(-y, size))
            series["/".join(counter)] = {"x": x[kept].round(2), "y": y[kept].round(4)}
    return series


def heat_map(table: RankSteps, median_step_s: float) -> dict[str, Any] | None:
    """Gives lateness in microseconds. A cell is the latest of a block of ranks and steps, or -1."""
    ranks, steps = table.lateness.shape
    if ranks < 2 or not steps:
        return None
    height, width = _group_size(ranks, MAX_HEAT_ROWS), _group_size(steps, MAX_HEAT_COLUMNS)
    rows, means, highs = [], [], []
    for top in range(0, ranks, height):
        band = np.maximum(table.lateness[top : top + height], 0)
        known = [rank[~np.isnan(rank)] for rank in band]
        means += [float(rank.mean()) if len(rank) else 0.0 for rank in known]
        highs += [float(np.percentile(rank, 90)) for rank in known if len(rank)]
        band = np.nan_to_num(band, nan=-1)
        step = _largest_of_each(band.max(axis=0), width)
        rank = band[:, step].argmax(axis=0)
        late = np.maximum(-1, _microseconds(band[rank, step]))
        names = np.array(table.ranks[top : top + height])
        rows.append({"ranks": names[[0, -1]], "late": late, "rank": names[rank], "step": table.steps[step]})
    return {
        "count": steps,
        "size": width,
        "step": table.steps[::width],
        "rows": rows,
        "full_colour_s": max(_NOTABLY_LATE * median_step_s, 1e-6, *highs),
        "latest": [
            {"rank": table.ranks[index], "mean_s": means[index]}
            for index in np.argsort(means)[::-1][:_LATEST_RANKS]
        ],
    }


def _group_size(count: int, most_groups: int) -> int:
    return math.ceil(count / most_groups)


def _largest_of_each(values: np.ndarray, size: int) -> np.ndarray:
    """The index of the largest value in each group of `size`."""
    padded = np.pad(values, (0, -len(values) % size), constant_values=-np.inf)
    return padded.reshape(-1, size).argmax(axis=1) + np.arange(0, len(values), size)


def _microseconds(seconds: np.ndarray) -> np.ndarray:
    return np.rint(np.nan_to_num(seconds, posinf=0, neginf=0) * np.float64(1e6)).astype(np.int64)
