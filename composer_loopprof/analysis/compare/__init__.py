"""Two runs side by side: what changed, whether that is more than noise, and whether it fails a gate."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from ...traces.digest import Digest
from ..results import Analysis
from ..sections.model import model_work
from ..streams import Stream
from .changes import changed_lines, changed_modules, changed_operators, changed_peak
from .findings import compare_findings
from .load import added_by_load, weigh_load
from .looked_for import stream_of
from .ranks import TRACE, paces_of, ranks_to_compare, shown_rank, step_lengths_of
from .series import Change, judged
from .stalls import new_stalls
from .steps import compare_steps
from .traces import compare_gpus, compare_traced_steps
from .warnings import run_warnings, trace_warnings

COMPARISON_FORMAT = 1
# A smaller stream is shown, and fails no gate.
_GATED_SHARE = 0.1

Comparison = dict[str, Any]


def compare(
    before: Analysis,
    after: Analysis,
    limit_percent: float | None,
    flaws_before: Sequence[str] = (),
    flaws_after: Sequence[str] = (),
) -> Comparison:
    """Compares two runs, or two sets of plain traces. Raises ValueError if they have no steps to compare.

    A flaw, such as "was cut short", is a warning, and one of the later run fails the gate.
    """
    sides = (before, after)
    if bool(before.traces) != bool(after.traces):
        plain, other = ("A", "B") if before.traces else ("B", "A")
        raise ValueError(
            f"{plain} is plain traces and {other} is not. Tracing slows steps, so give two run folders, or "
            "the traces of both"
        )
    a, b = map(_seconds_by_stream, sides)
    flaws = [f"B {flaw}" for flaw in flaws_after]
    warnings = [f"{flaw}." for flaw in (*(f"A {flaw}" for flaw in flaws_before), *flaws)]
    failed = (list(b or a) or ["train"]) if flaws and limit_percent is not None else []
    shared = [name for name in a if name in b]
    if not shared and not failed:
        raise ValueError(" ".join([_why_nothing_is_shared(a, b, bool(before.traces)), *warnings]))
    streams: dict[str, Change] = {}
    if shared and before.traces:
        streams = {TRACE: _compare_traces(sides)}
        warnings += trace_warnings(sides, streams[TRACE])
    elif shared:
        streams = _compare_runs(sides, shared)
        warnings += run_warnings(_timed_streams(before), _timed_streams(after), streams)
    findings = compare_findings(before, after)
    for name, stream in streams.items():
        _add_gains(stream, name, findings["gone"], before)
    if shared and limit_percent is not None and not failed:
        seconds = [b[name] for name in shared]
        least_s = min(_GATED_SHARE * sum(seconds), max(seconds))
        failed = [name for name in shared if b[name] >= least_s and failures(streams[name], limit_percent)]
    return {
        "format": COMPARISON_FORMAT,
        "streams": streams,
        "warnings": warnings,
        "fail_above_percent": limit_percent,
        "failed": failed,
        "flaws": flaws,
        "findings": findings,
        "memory": changed_peak(before, after),
    }


def failures(stream: Change, limit_percent: float) -> list[str]:
    """Gives the ways in which a compared stream is over the limit: "slower", "stalls", both or neither."""
    limit, stalls = limit_percent / 100 + added_by_load(stream), stream["new_stalls"]
    is_over = {
        "slower": stream["verdict"] == "slower" and judged(stream)["change"] > limit,
        "stalls": stalls and stalls["is_checked_in_a"] and stalls["share"] > limit,
    }
    return [way for way, is_so in is_over.items() if is_so]


def _timed_streams(side: Analysis) -> dict[str, Stream]:
    return {stream.name: stream for stream in side.streams if stream.step_count and stream.steady_s}


def _seconds_by_stream(side: Analysis) -> dict[str, float]:
    if side.traces and (seconds := sum(step_lengths_of(side, shown_rank(side)))):
        return {TRACE: seconds}
    return {name: stream.steady_s for name, stream in _timed_streams(side).items()}


def _why_nothing_is_shared(a: dict[str, float], b: dict[str, float], are_traces: bool) -> str:
    if are_traces:
        which = " and ".join(label for label, side in (("A", a), ("B", b)) if not side)
        return f"the traces of {which} have no steps; give torch.profiler a schedule, and call its step()."
    names = " and ".join(
        f"{label} has {', '.join(side) or 'no steps'}" for label, side in (("A", a), ("B", b))
    )
    return f"the runs share no stream: {names}."


def _compare_runs(sides: Sequence[Analysis], names: list[str]) -> dict[str, Change]:
    @cache
    def of_rank(index: int, rank: int) -> Analysis:
        side = sides[index]
        return side.of_rank(rank) if side.of_rank and rank != shown_rank(side) else side

    compared = {}
    for name in names:
        shown = [of_rank(index, rank) for index, rank in enumerate(ranks_to_compare(sides, name))]
        a, b = streams = [one for side in shown if (one := stream_of(side, name))]
        row = compared[name] = compare_steps(a, b)
        weigh_load(row, streams, shown)
        row |= _ranks(sides, name, [shown_rank(side) for side in shown])
        row |= {
            "new_stalls": new_stalls(row, a, b),
            "gpu": compare_gpus(row, [side.digests[name] for side in shown]),
            "lines": changed_lines(row, streams),
            "modules": changed_modules(row, [s.report["streams"][name].get("modules", []) for s in shown]),
            "operators": [],
        }
    return compared


def _compare_traces(sides: Sequence[Analysis]) -> Change:
    ranks = ranks_to_compare(sides, TRACE)
    digests = [
        Digest.merge([file.digest for own, file in side.traces.files if own == rank and file.step_lengths])
        for side, rank in zip(sides, ranks, strict=True)
        if side.traces
    ]
    row = compare_traced_steps(list(map(step_lengths_of, sides, ranks)), digests)
    gpu = compare_gpus(row, digests)
    return {
        **row,
        **_ranks(sides, TRACE, ranks),
        "load": None,
        "new_stalls": None,
        "gpu": gpu,
        "lines": [],
        "modules": changed_modules(row, [model_work(digest).get("modules", []) for digest in digests]),
        # On a GPU, an operator's own time is only that of its launches.
        "operators": [] if gpu else changed_operators(row, digests),
    }


def _ranks(sides: Sequence[Analysis], name: str, chosen: list[int]) -> Change:
    counts = [len(paces_of(side, name)) or 1 for side in sides]
    return {"a_rank": chosen[0], "b_rank": chosen[1], "a_ranks": counts[0], "b_ranks": counts[1]}


def _add_gains(stream: Change, name: str, gone: list[Any], before: Analysis) -> None:
    """Sets what the findings that are gone had promised beside what was measured."""
    # Plain traces predict an untraced step, which they do not measure.
    own = stream_of(before, name)
    expected = [row["expected_step_s"] for row in gone if row["stream"] == name]
    gains = [1 - seconds / own.step_s for seconds in expected if own and seconds is not None]
    stream["predicted_gain"] = min(sum(gains), 1.0) if gains else None
    stream["measured_gain"] = None if stream["verdict"] == "unknown" else -judged(stream)["change"]
