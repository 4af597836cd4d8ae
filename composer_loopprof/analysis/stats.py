"""The statistics of one row of a report."""

from typing import Any

import numpy as np

_PERCENTILES = (50, 95, 99)
STATS_KEYS = (
    "count",
    "total_s",
    "mean_s",
    "std_s",
    "min_s",
    "min_step",
    "max_s",
    "max_step",
    "p50_s",
    "p95_s",
    "p99_s",
)


def stats(
    seconds: np.ndarray, steps: np.ndarray, is_traced: np.ndarray, counts: np.ndarray | None = None
) -> dict[str, Any]:
    """Each entry is one sample, or `counts` equal samples that took `seconds` together.

    Traced samples stay out of the percentiles if there are others. What is undefined is None.
    """
    result: dict[str, Any] = {**dict.fromkeys(STATS_KEYS), "count": 0, "total_s": 0.0}
    if not len(seconds):
        return result
    seconds = seconds.astype(np.float64, copy=False)
    if counts is not None and counts.max() == 1:
        counts = None
    samples = seconds if counts is None else seconds / counts
    count, total = len(seconds) if counts is None else int(counts.sum()), float(seconds.sum())
    least, most = samples.argmin(), samples.argmax()
    result.update(count=count, total_s=total, mean_s=total / count)
    result.update(min_s=float(samples[least]), min_step=int(steps[least]))
    result.update(max_s=float(samples[most]), max_step=int(steps[most]))
    if count > 1:
        variance = np.average((samples - total / count) ** 2, weights=counts)
        result["std_s"] = float(np.sqrt(variance * count / (count - 1)))
    kept = slice(None) if is_traced.all() else ~is_traced
    values = _percentiles(samples[kept], None if counts is None else counts[kept])
    result.update(
        {f"p{percent}_s": float(value) for percent, value in zip(_PERCENTILES, values, strict=True)}
    )
    return result


def _percentiles(samples: np.ndarray, counts: np.ndarray | None) -> np.ndarray:
    if counts is None:
        return np.percentile(samples, _PERCENTILES)
    order = samples.argsort()
    reached = np.cumsum(counts[order])
    return samples[order][np.searchsorted(reached, np.array(_PERCENTILES) / 100 * reached[-1])]
