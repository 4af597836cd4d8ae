"""What the page's scripts are given."""

import gzip
from dataclasses import asdict
from pathlib import PurePath
from typing import Any

import msgspec

from ...analysis.findings.base import Finding
from ...analysis.report import ErrorRow, FindingRow
from ...analysis.results import Analysis
from ...analysis.status import RankStatus, job_state
from ...analysis.streams import Stream
from ...store.names import UNNAMED_RUN
from ...text import counted, storable
from ...traces.digest import Digest
from ..no_findings import without_findings
from ..state import whereabouts
from .failures import shortage_data, waits_data
from .leads import Case, leads_of, phase_of
from .memory import memory_data
from .steps import NamedSteps
from .streams import recorded_stream, traced_stream
from .traces import TraceLink


def page_data(analysis: Analysis, cycles: list[TraceLink]) -> dict[str, Any]:
    report = analysis.report
    run, plain = report["run"], report.get("trace")
    named = {stream: NamedSteps(stream) for stream in analysis.streams}
    streams = [recorded_stream(stream, analysis, steps) for stream, steps in named.items()]
    streams.sort(key=lambda stream: -stream["wall_s"])
    rank = run["rank"] if run else plain and plain["rank"]
    return {
        "title": title_of(analysis),
        "identity": f"{analysis.started} {rank}",
        "run": {**run, "folder": None} if run else None,
        "rank": rank,
        "ranks": run["ranks"] if run else plain["ranks"] if plain else [],
        "state": state_data(analysis.statuses, report.get("error")),
        "other_runs": report.get("other_runs", []),
        "notices": [storable(line) for line in (*report.get("damage", ()), *report["warnings"])],
        "findings": [
            _finding(row, _case(finding, analysis, named))
            for row, finding in zip(report["findings"], analysis.findings, strict=True)
        ],
        "limits": [
            {**asdict(one), "stream": name, "sides": one.sides} for name, one in analysis.limits.items()
        ],
        "waits": waits_data(analysis.hang),
        "shortage": shortage_data(analysis.shortage),
        "without_findings": without_findings(analysis)
        if run or plain or analysis.snapshot or analysis.dumps
        else "These traces give no finding.",
        "about": _about(analysis),
        "not_checked": report.get("not_checked", []),
        "streams": [traced_stream(analysis)] if plain else streams,
        "cycles": [{**cycle.facts, "id": cycle.id, "absence": cycle.absence} for cycle in cycles],
        "unlisted_cycles": max(0, len(report["traces"]) - len(cycles)),
        "memory": memory_data(analysis.memory),
        "lifetime": report.get("lifetime"),
        "overhead": report.get("overhead"),
    }


def state_data(statuses: list[RankStatus], error: ErrorRow | None) -> dict[str, Any] | None:
    return {"name": job_state(statuses), "groups": whereabouts(statuses, error)} if statuses else None


def title_of(analysis: Analysis) -> str:
    report = analysis.report
    other = analysis.dumps[0] if analysis.dumps else analysis.snapshot
    if path := report["trace"]["path"] if "trace" in report else other:
        return storable(path).rstrip("/").rpartition("/")[2]
    if not (run := report["run"]):
        return "No run"
    is_unnamed = run["name"] == UNNAMED_RUN
    return (is_unnamed and storable(PurePath(run["folder"]).name)) or run["name"]


def _about(analysis: Analysis) -> str | None:
    """Says what a report that has no streams was made from."""
    if analysis.dumps:
        return f"The flight recorder dumps of {counted(len(analysis.dumps[1]), 'rank')}"
    return "A snapshot of torch's CUDA allocator" if analysis.snapshot else None


def _case(finding: Finding, analysis: Analysis, named: dict[Stream, NamedSteps]) -> Case:
    stream = finding.stream
    digest = analysis.digests.get(stream.name if stream else "trace", Digest())
    return Case(finding, digest, named[stream] if stream else None, analysis.shortage)


def _finding(row: FindingRow, case: Case) -> dict[str, Any]:
    finding = case.finding
    where, stream = finding.where, finding.stream
    source = stream.record.sources.get((where["file"], where["line"])) if where and stream else None
    return {
        **row,
        "title": finding.title,
        "is_cost_known": finding.claim.seconds is not None,
        "is_fatal": finding.is_fatal,
        "source": source,
        "phase": phase_of(finding),
        "leads": leads_of(case),
    }


def packed(content: object) -> bytes:
    """Gives the content as gzipped JSON. Bytes are taken to be JSON already."""
    if not isinstance(content, bytes):
        content = msgspec.json.encode(content, enc_hook=lambda array: array.tolist())
    return gzip.compress(content, compresslevel=5, mtime=0)
