"""A stream's part of the report."""

from typing import Any

import numpy as np

from ..words import PHASES
from .slowest import slowest_steps
from .stats import stats
from .streams import Calls, Stream

_DATA = PHASES.index("data")


def timings(stream: Stream) -> dict[str, Any]:
    steps = stream.is_step
    numbers, is_traced, wall = stream.numbers[steps], stream.is_traced[steps], stream.wall_s
    phases = {}
    for index, phase in enumerate(PHASES):
        seconds = stream.phases[:, index].astype(np.float64)
        if total := float(seconds.sum()):
            # A phase that ran only between steps has a total, and no statistics.
            measured = slice(None) if seconds[steps].any() else slice(0)
            row = stats(seconds[steps][measured], numbers[measured], is_traced[measured])
            phases[phase] = {**row, "total_s": total, "share": total / wall}
            phases[phase]["between_steps_s"] = float(seconds[~steps].sum())
    result = {
        "steps": int(steps.sum()),
        "traced_steps": int(is_traced.sum()),
        "wall_s": wall,
        "step": stats(stream.seconds[steps], numbers, is_traced),
        "phases": phases,
        "callbacks": _rows(stream, "callback"),
        "markers": _rows(stream, "marker"),
        "between_events": _rows(stream, "gap"),
        "garbage_collection": next(iter(_rows(stream, "gc")), None),
        "slowest_steps": slowest_steps(stream),
        "loader": stream.loader,
    }
    _add_device_times(stream, result)
    return result


def _rows(stream: Stream, kind: str) -> list[dict[str, Any]]:
    nothing = np.zeros(0, int)
    rows = {a: _row(stream, Calls(a, nothing, nothing, nothing)) for a in stream.expected if a.kind == kind}
    rows.update((calls.account, _row(stream, calls)) for calls in stream.calls(kind))
    return sorted(rows.values(), key=lambda row: -row["total_s"])


def _row(stream: Stream, calls: Calls) -> dict[str, Any]:
    account = calls.account
    names = {"name": account.name}
    if account.kind == "callback":
        names.update(event=account.event, phase=PHASES[account.phase])
    return {
        **names,
        **stats(calls.seconds, stream.numbers[calls.row], stream.is_traced[calls.row], calls.count),
    }


def _add_device_times(stream: Stream, result: dict[str, Any]) -> None:
    rows, seconds = stream.device
    if not len(rows):
        return
    steps = stream.is_step[rows]
    for phase, host in result["phases"].items():
        column = seconds[:, PHASES.index(phase)].astype(np.float64)
        row = stats(column[steps], stream.numbers[rows][steps], stream.is_traced[rows][steps])
        host["device"] = {**row, "total_s": float(column.sum())}
    # The GPU spends time in `data` only once it has run out of queued work.
    waited = stream.phases[rows, _DATA].astype(np.float64)
    lost = np.minimum(waited, seconds[:, _DATA])
    result["data_wait"] = {"lost_s": float(lost.sum()), "covered_s": float((waited - lost).sum())}
