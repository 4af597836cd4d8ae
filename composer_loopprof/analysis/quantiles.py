"""Exact quantiles of long series.

numpy's own copy and partition the whole series. These order only the values near the one that is sought.
"""

import math

import numpy as np

LONG_SERIES = 10**5
_BLOCK = 2**18  # values compared at a time, so that their masks stay small
_STRIDE = 251  # a prime, so that the sample does not fall in with what a loop does every so many steps


def quantile(series: np.ndarray, share: float) -> float:
    """Gives what `np.quantile` does."""
    place, fraction = divmod(share * (len(series) - 1), 1)
    values = _values_from(series, int(place))
    low = float(values[0])
    return low + fraction * (float(values[1:].min()) - low) if fraction else low


def median(series: np.ndarray) -> float:
    return quantile(series, 0.5)


def lower_quantile(series: np.ndarray, share: float) -> np.number:
    """Gives one of the series' own values, as `np.quantile` does with `method="lower"`."""
    return _values_from(series, int(share * (len(series) - 1)))[0]


def _values_from(series: np.ndarray, index: int) -> np.ndarray:
    """Gives the value that sorting would put at an index, and then later ones, the next among them."""
    if len(series) >= LONG_SERIES:
        near, passed = _between(series, *_likely_bounds(series, index))
        if passed <= index < passed + len(near) - 1:  # or else the sample has misled us
            series, index = near, index - passed
    return np.partition(series, index)[index:]


def _likely_bounds(series: np.ndarray, index: int) -> np.ndarray:
    """Gives two values of a sample, at least four standard errors below and above a place in the order."""
    sample = np.sort(series[::_STRIDE])
    middle, margin = index // _STRIDE, 2 * math.isqrt(len(sample))
    return sample.take([middle - margin, middle + margin], mode="clip")


def _between(series: np.ndarray, low: np.number, high: np.number) -> tuple[np.ndarray, int]:
    """Gives the values between two bounds, and the number of lower ones."""
    parts, lower = [], 0
    for start in range(0, len(series), _BLOCK):
        block = series[start : start + _BLOCK]
        is_lower = block < low
        lower += np.count_nonzero(is_lower)
        parts.append(block.compress((block <= high) & ~is_lower))
    return np.concatenate(parts), lower
