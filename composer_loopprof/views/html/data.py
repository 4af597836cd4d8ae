"""What the page's scripts are given."""

import gzip
from typing import Any

import msgspec

from ...analysis.ranks import RankSteps
from ...analysis.report import Report
from ...analysis.results import Analysis
from ...analysis.streams import Stream
from ...phases import PHASES
from ...text import storable
from ..device_first import device_first, is_on_device
from ..text import without_findings
from .flames import python_flame, run_flame
from .series import counter_series, heat_map, step_series
from .timelines import slow_step_timeline
from .traces import TraceLink


def page_data(analysis: Analysis, cycles: list[TraceLink]) -> dict[str, Any]:
    report = analysis.report
    findings = zip(report["findings"], analysis.findings, strict=True)
    shown = [_stream(stream, report, analysis.ranks.get(stream.name)) for stream in analysis.streams]
    shown.sort(key=lambda stream: -stream["wall_s"])
    if lone := report.get("trace"):
        shown = [{**lone, "name": "trace", "path": None}]
    return {
        "title": title_of(report),
        "phases": PHASES,
        "run": {**report["run"], "folder": None} if report["run"] else None,
        "other_runs": report.get("other_runs", []),
        "notices": [storable(line) for line in (*report.get("damage", ()), *report["warnings"])],
        "findings": [{**row, "title": finding.title} for row, finding in findings],
        "without_findings": without_findings(report),
        "streams": shown,
        "cycles": [{**cycle.facts, "id": cycle.id, "absence": cycle.absence} for cycle in cycles],
        "unlisted_cycles": max(0, len(report["traces"]) - len(cycles)),
        "collectives": report.get("collectives"),
        "overhead": report.get("overhead"),
    }


def title_of(report: Report) -> str:
    if lone := report.get("trace"):
        return storable(lone["path"]).rstrip("/").rpartition("/")[2]
    return report["run"]["name"] if report["run"] else "No run"


def _stream(stream: Stream, report: Report, ranks: RankSteps | None) -> dict[str, Any]:
    timings = device_first(report["streams"][stream.name])
    in_cycles = {s for trace in report["traces"] if trace["stream"] == stream.name for s in trace["steps"]}
    return {
        **timings,
        "name": stream.name,
        "on_device": is_on_device(timings),
        "series": step_series(stream, list(in_cycles)),
        "counters": counter_series(stream),
        "flame": run_flame(stream.name, timings),
        "python_flame": python_flame(stream),
        "heat_map": heat_map(ranks, timings["step"]["p50_s"] or 0.0) if ranks else None,
        "slowest_steps": [
            {**slow, "timeline": slow_step_timeline(stream, slow)}
            for slow in timings.get("slowest_steps", ())
        ],
    }


def packed(content: object) -> bytes:
    """Gives the content as gzipped JSON. Bytes are taken to be JSON already."""
    if not isinstance(content, bytes):
        content = msgspec.json.encode(content, enc_hook=lambda array: array.tolist())
    return gzip.compress(content, compresslevel=5, mtime=0)
