"""Each stream's times: of its steps, phases, callbacks and markers."""

import numpy as np

from ...phases import PHASES
from ..causes import Causes
from ..report import CallRow, PhaseRow, Report, SlowStepRow, StreamReport
from ..run import RunData
from ..stats import stats
from ..streams import Calls, Stream

LISTED = 10
_DATA = PHASES.index("data")


def add_timings(report: Report, data: RunData) -> None:
    for stream in data.streams:
        steps = stream.is_step
        timings: StreamReport = {
            "steps": stream.step_count,
            "traced_steps": int(stream.is_traced[steps].sum()),
            "wall_s": stream.wall_s,
            "step": stats(stream.seconds[steps], stream.numbers[steps], stream.is_traced[steps]),
            "phases": _phases(stream),
            "callbacks": _rows(stream, "callback"),
            "markers": _rows(stream, "marker"),
            "between_events": _rows(stream, "gap"),
            "garbage_collection": next(iter(_rows(stream, "gc")), None),
            "slowest_steps": _slowest_steps(stream),
            "loader": stream.loader,
        }
        _add_device_times(stream, timings)
        report["streams"][stream.name].update(timings)


def _phases(stream: Stream) -> dict[str, PhaseRow]:
    phases: dict[str, PhaseRow] = {}
    for index, phase in enumerate(PHASES):
        seconds = stream.phases[:, index].astype(np.float64)
        if total := float(seconds.sum()):
            # A phase that ran only between steps has a total, and no statistics.
            steps = stream.is_step & seconds[stream.is_step].any()
            row = stats(seconds[steps], stream.numbers[steps], stream.is_traced[steps])
            phases[phase] = {**row, "total_s": total, "share": total / stream.wall_s}
            phases[phase]["between_steps_s"] = float(seconds[~stream.is_step].sum())
    return phases


def _rows(stream: Stream, kind: str) -> list[CallRow]:
    nothing = np.zeros(0, int)
    rows = {a: _row(stream, Calls(a, nothing, nothing, nothing)) for a in stream.expected if a.kind == kind}
    rows.update((calls.label, _row(stream, calls)) for calls in stream.calls(kind))
    return sorted(rows.values(), key=lambda row: -row["total_s"])


def _row(stream: Stream, calls: Calls) -> CallRow:
    label = calls.label
    numbers = stats(calls.seconds, stream.numbers[calls.row], stream.is_traced[calls.row], calls.count)
    if label.kind == "callback":
        return {"name": label.name, "event": label.event, "phase": PHASES[label.phase], **numbers}
    return {"name": label.name, **numbers}


def _slowest_steps(stream: Stream) -> list[SlowStepRow]:
    steps = np.flatnonzero(stream.is_step)
    if len(steps) > LISTED:
        steps = np.sort(steps[np.argpartition(-stream.seconds[steps], LISTED)[:LISTED]])
    causes = Causes(stream)
    return [
        {
            "step": int(stream.numbers[row]),
            "epoch": int(stream.rows["epoch"][row]),
            "seconds": float(stream.seconds[row]),
            "cause": causes.of(np.array([row])),
            "traced": bool(stream.is_traced[row]),
            "start_up": bool(stream.is_start_up[row]),
        }
        for row in steps[np.argsort(-stream.seconds[steps], kind="stable")]
    ]


def _add_device_times(stream: Stream, result: StreamReport) -> None:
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
