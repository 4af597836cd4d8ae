"""Each stream's times: of its steps, phases, callbacks and markers."""

import numpy as np

from ...phases import PHASES
from ..causes import Causes
from ..report import CallRow, DeviceStats, PhaseRow, Report, SlowStepRow, StreamReport
from ..run import RunData
from ..stats import stats
from ..streams import Calls, Stream

LISTED = 10


def add_timings(report: Report, data: RunData) -> None:
    for stream in data.streams:
        steps = np.flatnonzero(stream.is_step)
        timings: StreamReport = {
            "steps": stream.step_count,
            "traced_steps": int(stream.is_traced[steps].sum()),
            "wall_s": stream.wall_s,
            "step_s": stream.step_s or None,
            "step": {**stats(stream, steps, stream.host.seconds[stream.is_step])},
            "phases": _phases(stream, steps),
            "callbacks": _rows(stream, "callback"),
            "markers": _rows(stream, "marker"),
            "between_events": _rows(stream, "gap"),
            "garbage_collection": next(iter(_rows(stream, "gc")), None),
            "slowest_steps": _slowest_steps(stream),
            "loader": stream.loader,
        }
        for event in stream.record.events:
            if event.kind == "step_definition" and event.details.get("stream") == stream.name:
                timings["step_definition"] = str(event.details.get("text"))
        _add_device_times(stream, timings)
        report["streams"][stream.name].update(timings)


def _phases(stream: Stream, steps: np.ndarray) -> dict[str, PhaseRow]:
    return {phase: row for phase in PHASES if (row := _phase(stream, steps, phase))}


def _phase(stream: Stream, steps: np.ndarray, phase: str) -> PhaseRow | None:
    seconds = stream.host.phase(phase)
    total = float(seconds.sum(dtype=np.float64))
    if not total and not (stream.device and stream.device.phase(phase).any()):
        return None
    # A phase that ran only between steps has a total, and no statistics.
    in_steps = seconds[stream.is_step]
    row = stats(stream, steps, in_steps if in_steps.any() else in_steps[:0])
    between_s = float(seconds[~stream.is_step].sum(dtype=np.float64))
    return {**row, "total_s": total, "share": total / (stream.wall_s or 1), "between_steps_s": between_s}


def _rows(stream: Stream, kind: str) -> list[CallRow]:
    nothing = np.zeros(0, int)
    rows = {a: _row(stream, Calls(a, nothing, nothing, nothing)) for a in stream.expected if a.kind == kind}
    rows |= {calls.label: _row(stream, calls) for calls in stream.calls(kind)}
    return sorted(rows.values(), key=lambda row: -row["total_s"])


def _row(stream: Stream, calls: Calls) -> CallRow:
    label = calls.label
    numbers = stats(stream, calls.row, calls.seconds, calls.count)
    if label.kind == "callback":
        return {"name": label.name, "event": label.event, "phase": PHASES[label.phase], **numbers}
    return {"name": label.name, **numbers}


def _slowest_steps(stream: Stream) -> list[SlowStepRow]:
    on_device = stream.is_on_device
    is_listed = stream.is_step & stream.has_device_time if on_device else stream.is_step
    if is_listed.sum() > LISTED:
        is_listed = is_listed & (
            stream.times.seconds >= np.partition(stream.times.seconds[is_listed], -LISTED)[-LISTED]
        )
    steps = np.flatnonzero(is_listed)
    steps = steps[np.argsort(-stream.times.seconds[steps], kind="stable")[:LISTED]]
    causes = Causes(stream)
    return [
        {
            "step": int(stream.numbers[row]),
            "epoch": int(stream.epochs[row]),
            "seconds": float(stream.host.seconds[row]),
            "device_s": float(stream.times.seconds[row]) if on_device else None,
            "cause": cause,
            "where": causes.line_of(row),
            "traced": bool(stream.is_traced[row]),
            "start_up": bool(stream.is_start_up[row]),
        }
        for row, cause in zip(steps, causes.of_each(steps), strict=True)
    ]


def _add_device_times(stream: Stream, result: StreamReport) -> None:
    if stream.device is None:
        return
    rows = np.flatnonzero(stream.has_device_time)
    whole_s = float(stream.device.seconds[rows].sum()) or 1.0

    def summed_up(times: np.ndarray, at: np.ndarray, counts: np.ndarray | None = None) -> DeviceStats:
        row = stats(stream, at, times, counts)
        return {**row, "share": row["total_s"] / whole_s}

    for phase, host in result["phases"].items():
        column = stream.device.phase(phase)[rows].astype(np.float64)
        steps, total = stream.is_step[rows], float(column.sum())
        steps = steps & (bool(host["count"]) or column[steps].any())
        host["device"] = {**summed_up(column[steps], rows[steps]), "total_s": total, "share": total / whole_s}
    if stream.is_on_device:
        steps = rows[stream.is_step[rows]]
        result["step"]["device"] = summed_up(stream.times.seconds[steps], steps)
        callbacks = {(row["name"], row["event"]): row for row in result["callbacks"]}
        for index, label in enumerate(stream.record.labels):
            if label.kind == "callback" and (calls := stream.callback_calls(index)):
                timed = stream.has_device_time[calls.row]
                device = summed_up(calls.seconds[timed], calls.row[timed], calls.count[timed])
                callbacks[label.name, label.event]["device"] = device
    # The GPU spends time in `data` once it has run out of queued work, or on the loader's own kernels.
    waited = stream.host.phase("data")[rows].astype(np.float64)
    lost = np.minimum(waited, stream.device.phase("data")[rows])
    result["data_wait"] = {"lost_s": float(lost.sum()), "covered_s": float((waited - lost).sum())}
