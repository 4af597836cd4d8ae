"""The statistics of one row of a report."""

from typing import cast

import numpy as np

from .report import Stats

_PERCENTILES = (50, 95, 99)


def stats(
    seconds: np.ndarray, steps: np.ndarray, is_traced: np.ndarray, counts: np.ndarray | None = None
) -> Stats:
    """Sums up samples. Each entry is one, or `counts` equal samples that took `seconds` in all.

    Traced samples stay out of the percentiles if there are others. What is undefined is None.
    """
    if not len(seconds):
        return cast(Stats, {**dict.fromkeys(Stats.__annotations__), "count": 0, "total_s": 0.0})
    seconds = seconds.astype(np.float64, copy=False)
    if counts is not None and counts.max() == 1:
        counts = None
    samples = seconds if counts is None else seconds / counts
    count, total = len(seconds) if counts is None else int(counts.sum()), float(seconds.sum())
    least, most = samples.argmin(), samples.argmax()
    variance = np.average((samples - total / count) ** 2, weights=counts)
    kept = slice(None) if is_traced.all() else ~is_traced
    p50, p95, p99 = _percentiles(samples[kept], None if counts is None else counts[kept]).tolist()
    return Stats(
        count=count,
        total_s=total,
        mean_s=total / count,
        std_s=float(np.sqrt(variance * count / (count - 1))) if count > 1 else None,
        min_s=float(samples[least]),
        min_step=int(steps[least]),
        max_s=float(samples[most]),
        max_step=int(steps[most]),
        p50_s=p50,
        p95_s=p95,
        p99_s=p99,
    )


def _percentiles(samples: np.ndarray, counts: np.ndarray | None) -> np.ndarray:
    if counts is None:
        return np.percentile(samples, _PERCENTILES)
    order = samples.argsort()
    reached = np.cumsum(counts[order])
    return samples[order][np.searchsorted(reached, np.array(_PERCENTILES) / 100 * reached[-1])]
