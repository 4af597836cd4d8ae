"""Memory that stays from step to step: how fast it grows, and what holds it."""

from dataclasses import dataclass, field

import numpy as np
from msgspec import convert

from ..store.reader import Record
from ..store.schema import BETWEEN_STEPS, COUNTERS, HELD_BYTES, KEPT, TRACED, Holder

_BETWEEN_STEPS_ON_A_GPU = COUNTERS.index(("memory/cuda", "allocated_gb"))
_LEAST_RISES, _LEAST_SHARE = 3, 0.1


@dataclass(frozen=True)
class Growth:
    """A rise that has not come back. `rises` counts the readings that saw it go on."""

    bytes: int
    per_step: float
    rises: int = 0
    holders: list[Holder] = field(default_factory=list)


def held_bytes(record: Record, device: str) -> tuple[np.ndarray, np.ndarray]:
    """Gives the newest attempt's rows at whose end "cpu" or "cuda" was read, and what it held."""
    name, entries = HELD_BYTES[device], record.tables["quantities"]
    entries = entries[entries["quantity"] == [*record.quantity_names, name].index(name)]
    rows, sizes = entries["row"], entries["value"]
    if device == "cuda" and not record.memory(
        on_gpu=True
    ):  # an older record has a few samples in their place
        samples = record.counters[record.counters["counter"] == _BETWEEN_STEPS_ON_A_GPU]
        rows = np.searchsorted(np.maximum.accumulate(record.rows["start"]), samples["time"]) - 1
        sizes = 1e9 * samples["value"].astype(np.float64)
    is_kept = (rows >= record.attempt_starts[-1]) & (rows < len(record.rows))
    return rows[is_kept], sizes[is_kept]


def steps_at(record: Record, rows: np.ndarray) -> np.ndarray:
    """Counts the steps of all streams up to each of these rows."""
    return np.cumsum(record.rows["flags"] & BETWEEN_STEPS == 0)[rows]


def growth_of(record: Record, device: str) -> Growth | None:
    """Finds growth that was still going on at the end, however few steps it has had."""
    rows, sizes = held_bytes(record, device)
    if device == "cpu":  # the second step still touches new pages
        rows, sizes = rows[1:], sizes[1:]
    if len(rows) <= _LEAST_RISES:
        return None
    floor = np.minimum.accumulate(sizes[::-1])[::-1]  # what it never fell below again
    rises, steps = np.diff(floor), steps_at(record, rows)
    is_jobs = np.ones(len(rises), bool)
    if device == "cpu":  # torch.profiler takes memory too, until the step after its cycle
        traced = np.cumsum(record.rows["flags"] & TRACED != 0)
        is_jobs = traced[rows[1:]] == traced[(rows[:-1] - 1).clip(0)]
    (rising,) = np.nonzero(is_jobs & (rises > 0.002 * floor[:-1]))
    if len(rising) < _LEAST_RISES:
        return None
    first, last = rising[0], rising[-1] + 1
    grown, span = rises[rising].sum(), steps[last] - steps[first]
    noise = -np.diff(sizes)[is_jobs].min()
    has_stopped = np.diff(steps)[last:][is_jobs[last:]].sum() > 3 * span / len(rising)
    if has_stopped or grown < max(1.5 * rises[rising].max(), 3 * noise):
        return None
    # The first rise may have come at any step since the reading before it.
    per_step = rises[rising[1:]].sum() / max(
        1, np.diff(steps)[first + 1 : last][is_jobs[first + 1 : last]].sum()
    )
    total = int(min(per_step * span, floor[-1] - floor[first]))
    return (
        Growth(total, per_step, len(rising), keepers(record, device))
        if total >= _LEAST_SHARE * floor[first]
        else None
    )


def keepers(record: Record, device: str) -> list[Holder]:
    """Gives the line whose allocations stay, and the variable that keeps them, as far as they were found."""
    found = [event.details for event in record.newest_events(KEPT) if event.details["device"] == device]
    return convert(found[-1]["holders"], list[Holder]) if found else []
