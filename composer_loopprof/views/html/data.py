"""What the page's scripts are given."""

import gzip
from typing import Any

import msgspec

from ...analysis.findings.base import Finding
from ...analysis.report import FindingRow, Report
from ...analysis.results import Analysis
from ...analysis.status import RankStatus, job_state
from ...text import storable
from ..no_findings import without_findings
from ..state import whereabouts
from .leads import leads_of, phase_of
from .streams import recorded_stream, traced_stream
from .traces import TraceLink


def page_data(analysis: Analysis, cycles: list[TraceLink]) -> dict[str, Any]:
    report = analysis.report
    run, plain = report["run"], report.get("trace")
    streams = [recorded_stream(stream, analysis) for stream in analysis.streams]
    streams.sort(key=lambda stream: -stream["wall_s"])
    rank = run["rank"] if run else plain and plain["rank"]
    return {
        "title": title_of(report),
        "identity": f"{analysis.started} {rank}",
        "run": {**run, "folder": None} if run else None,
        "rank": rank,
        "ranks": run["ranks"] if run else plain["ranks"] if plain else [],
        "state": state_data(analysis.statuses),
        "other_runs": report.get("other_runs", []),
        "notices": [storable(line) for line in (*report.get("damage", ()), *report["warnings"])],
        "findings": list(map(_finding, report["findings"], analysis.findings)),
        "without_findings": without_findings(report) if run else "These traces give no finding.",
        "not_checked": report.get("not_checked", []),
        "streams": [traced_stream(analysis)] if plain else streams,
        "cycles": [{**cycle.facts, "id": cycle.id, "absence": cycle.absence} for cycle in cycles],
        "unlisted_cycles": max(0, len(report["traces"]) - len(cycles)),
        "collectives": report.get("collectives"),
        "lifetime": report.get("lifetime"),
        "overhead": report.get("overhead"),
    }


def state_data(statuses: list[RankStatus]) -> dict[str, Any] | None:
    return {"name": job_state(statuses), "groups": whereabouts(statuses)} if statuses else None


def title_of(report: Report) -> str:
    if lone := report.get("trace"):
        return storable(lone["path"]).rstrip("/").rpartition("/")[2]
    return report["run"]["name"] if report["run"] else "No run"


def _finding(row: FindingRow, finding: Finding) -> dict[str, Any]:
    where, stream = finding.where, finding.stream
    source = stream.record.sources.get((where["file"], where["line"])) if where and stream else None
    return {
        **row,
        "title": finding.title,
        "source": source,
        "phase": phase_of(finding),
        "leads": list(leads_of(finding)),
    }


def packed(content: object) -> bytes:
    """Gives the content as gzipped JSON. Bytes are taken to be JSON already."""
    if not isinstance(content, bytes):
        content = msgspec.json.encode(content, enc_hook=lambda array: array.tolist())
    return gzip.compress(content, compresslevel=5, mtime=0)
