"""The statistics of one row of a report."""

import math
from typing import cast

import numpy as np

from .report import Stats
from .streams import Stream

_SHARES = (0.5, 0.95, 0.99)


def stats(stream: Stream, rows: np.ndarray, seconds: np.ndarray, counts: np.ndarray | None = None) -> Stats:
    """Sums up samples. Each entry is one, or `counts` equal samples that took `seconds` in all.

    `rows` has each entry's row in the stream. Traced samples stay out of the percentiles if there are
    others. What is undefined is None.
    """
    if not len(seconds):
        return cast(Stats, {**dict.fromkeys(Stats.__annotations__), "count": 0, "total_s": 0.0})
    if counts is not None and counts.max() == 1:
        counts = None
    seconds = np.ascontiguousarray(seconds)  # a table's column is slow to go through several times
    samples = seconds if counts is None else np.divide(seconds, counts, dtype=np.float64)
    count, total = len(seconds) if counts is None else int(counts.sum()), float(seconds.sum(dtype=np.float64))
    least, most = samples.argmin(), samples.argmax()
    squares = np.subtract(samples, total / count, dtype=np.float64)
    squares *= squares
    kept: slice | np.ndarray = slice(None)
    if stream.is_traced.any() and not (is_traced := stream.is_traced[rows]).all():
        kept = ~is_traced
    p50, p95, p99 = _percentiles(samples[kept], None if counts is None else counts[kept])
    return Stats(
        count=count,
        total_s=total,
        mean_s=total / count,
        std_s=math.sqrt((squares if counts is None else squares * counts).sum() / (count - 1))
        if count > 1
        else None,
        min_s=float(samples[least]),
        min_step=int(stream.numbers[rows[least]]),
        max_s=float(samples[most]),
        max_step=int(stream.numbers[rows[most]]),
        p50_s=p50,
        p95_s=p95,
        p99_s=p99,
    )


def _percentiles(samples: np.ndarray, counts: np.ndarray | None) -> list[float]:
    if counts is None:  # np.quantile gives the same, but its partitioning is slower than a sort
        ordered, places = np.sort(samples), np.array(_SHARES) * (len(samples) - 1)
        low, high = ordered[np.floor(places).astype(int)], ordered[np.ceil(places).astype(int)]
        return (low + places % 1 * (high - low)).tolist()
    order = samples.argsort()
    reached = np.cumsum(counts[order])
    return samples[order[np.searchsorted(reached, np.array(_SHARES) * reached[-1])]].tolist()
