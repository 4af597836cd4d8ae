"""One stream as the page is given it: its part of the report, its charts and its flame graphs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...analysis.modules import without_overlap
from ...analysis.report import StreamReport
from ...analysis.results import Analysis
from ...analysis.sections import tables_of
from ...analysis.streams import Stream
from ...analysis.tables import Table
from ...text import counted
from ...traces.digest import Digest
from ..device_first import device_first, is_on_device
from .flames import Frame, kernel_flame, operator_flame, python_flame, run_flame
from .roofline import roofline_plot
from .rows import parts_of_other, with_the_rest
from .series import counter_series, heat_map, step_series
from .steps import NamedSteps


def recorded_stream(stream: Stream, analysis: Analysis, named: NamedSteps) -> dict[str, Any]:
    report, name = analysis.report, stream.name
    timings, other = device_first(report["streams"][name]), parts_of_other(report["streams"][name])
    in_cycles = {step for trace in report["traces"] if trace["stream"] == name for step in trace["steps"]}
    ranks = analysis.ranks.get(name)
    traced = _traced_work(name, timings, analysis.digests[name])
    clock = "The GPU's time in all" if is_on_device(timings) else "All"
    whole_run = _flame("Whole run", f"{clock} steps, down to callbacks", run_flame(name, timings, other))

    flames = traced["flames"]
    if python := python_flame(stream):
        scope = "Python on the host, estimated from stack samples of all steps. Libraries are paler"
        flames.insert(1 if traced["kernels"] else 0, _flame("Python", scope, python))

    def linked(row: Any, label: str | None = None) -> dict[str, Any]:
        key = named.of_call(label or row["name"], row.get("event", ""), row.get("max_step"))
        return {**row, "timeline": key}

    gaps = [row["name"] for row in timings["between_events"]]
    return {
        **timings,
        **traced,
        "name": name,
        "on_device": is_on_device(timings),
        "series": step_series(stream, list(in_cycles)),
        "counters": counter_series(stream),
        "heat_map": heat_map(ranks, timings["step"]["p50_s"] or 0.0) if ranks else None,
        "flames": [*flames, whole_run],
        "slowest_steps": list(map(named.slowest, timings["slowest_steps"])),
        "phases": {
            phase: {**row, "timeline": named.of_phase(phase, row["max_step"])}
            for phase, row in timings["phases"].items()
        },
        "callbacks": list(map(linked, timings["callbacks"])),
        "markers": [linked(row) for row in (*timings["markers"], timings["garbage_collection"]) if row],
        "other": [*map(linked, other, gaps), *other[len(gaps) :]],
        "tables": [_table(one, named) for one in (*tables_of(report, name), *tables_of(report, None))],
        "timelines": named.timelines,
    }


def traced_stream(analysis: Analysis) -> dict[str, Any]:
    """Gives plain traces as a stream."""
    trace = analysis.report["trace"]
    traced = _traced_work("trace", trace, analysis.digests["trace"])
    return {**trace, **traced, "name": "trace", "path": None, "tables": tables_of(analysis.report, None)}


def _table(table: Table, named: NamedSteps) -> Table:
    """Gives each row that names one of the stream's steps the key of that step's timeline."""
    key = next((column.key for column in table.columns if column.unit == "step"), None)
    if key is None or table.stream is None:
        return table
    return replace(table, rows=[{**row, "timeline": named.of_step(row[key])} for row in table.rows])


def _traced_work(name: str, stream: StreamReport, digest: Digest) -> dict[str, Any]:
    scope = f"all {counted(digest.steps, 'traced step')}" if digest.steps > 1 else "the traced step"
    scope = scope if digest.steps else "the whole trace"
    return {
        "traced_scope": scope,
        "traced_count": digest.steps,
        "modules": without_overlap(stream.get("modules", [])),
        "roofline_plot": roofline_plot(stream, digest),
        "operators": with_the_rest(stream["operators"], digest.operators, "operator"),
        "kernels": with_the_rest(stream["kernels"], digest.kernels, "kernel"),
        "flames": list(_traced_flames(name, digest, scope)),
    }


def _traced_flames(name: str, digest: Digest, scope: str) -> Iterator[dict[str, Any]]:
    if digest.kernels:
        yield _flame("Kernels", f"Kernels on the GPU, added up over {scope}", kernel_flame(digest.kernels))
    # Without steps, a digest does not know how long its trace is. The open trace's own graph does.
    if digest.steps:
        yield _flame(
            "Operators", f"Operators on the host, added up over {scope}", operator_flame(name, digest, 0)
        )


def _flame(title: str, scope: str, tree: Frame) -> dict[str, Any]:
    return {"title": title, "scope": scope, "tree": tree}
