"""The analysis of a run or of plain traces: its sections and its findings, put together."""

from dataclasses import dataclass, field

from ..traces.digest import Digest
from .collectives import collective_rows
from .findings import find
from .findings.base import Context, Finding
from .plain_traces import PlainTraces
from .ranks import RankSteps
from .report import Report, TraceRow, empty_report
from .run import RunData
from .sections import SECTIONS
from .sections.model import model_work
from .sections.operators import trace_warnings, traced_work
from .status import RankStatus
from .streams import Stream


@dataclass
class Analysis:
    """The report, and the detail behind it that only the page shows."""

    report: Report
    findings: list[Finding] = field(default_factory=list)
    streams: list[Stream] = field(default_factory=list)
    ranks: dict[str, RankSteps] = field(default_factory=dict)
    digests: dict[str, Digest] = field(default_factory=dict)
    statuses: list[RankStatus] = field(default_factory=list)
    # When the run began, exactly. Unlike its number or its name, that tells it from any other.
    started: float | None = None


def analyse_run(data: RunData) -> Analysis:
    report = empty_report([])
    report["streams"] = {stream.name: {} for stream in data.streams}
    found = _findings(data)
    report["findings"] = [finding.row(sum(stream.wall_s for stream in data.streams)) for finding in found]
    for add_section in SECTIONS:
        add_section(report, data)
    ranks = {name: one.rank_steps() for name, one in data.peers.items()}
    return Analysis(report, found, data.streams, ranks, data.digests, data.statuses, data.run.started)


def _findings(data: RunData) -> list[Finding]:
    """Has a scope of its own, so that the context's long series are freed before the sections begin."""
    context = Context(data.streams, data.digests, data.peers, collectives=data.collectives)
    context.streams_of_rank = data.streams_of_rank
    return find(context)


def analyse_traces(traces: PlainTraces) -> Analysis:
    digest = traces.digest
    report = empty_report([*traces.warnings, *trace_warnings(digest)])
    found = find(Context([], {}, {}, trace=digest, collectives={"": traces.collectives}))
    report["findings"] = [finding.row() for finding in found]
    report["damage"] = traces.damage
    report["collectives"] = collective_rows(traces.collectives)
    report["trace"] = {"path": traces.location, "rank": traces.rank, "ranks": traces.ranks}
    report["trace"].update({"steps": digest.steps, **traced_work(digest), **model_work(digest)})
    report["traces"] = [
        TraceRow(path=file.path, stream="trace", rank=rank, steps=file.steps, partial=False, reason="")
        for rank, file in traces.files
        if file.path != traces.location
    ]
    return Analysis(report, found, digests={"trace": digest})
