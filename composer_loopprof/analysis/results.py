"""The analysis of a run or of a trace file: its sections and its findings, put together."""

from dataclasses import dataclass, field

from ..traces.digest import Digest
from .findings import find
from .findings.base import Context, Finding
from .ranks import RankSteps
from .report import Report, empty_report
from .run import RunData
from .sections import SECTIONS
from .sections.operators import traced_work
from .streams import Stream


@dataclass
class Analysis:
    """The report, and the detail behind it that only the page shows."""

    report: Report
    findings: list[Finding] = field(default_factory=list)
    streams: list[Stream] = field(default_factory=list)
    ranks: dict[str, RankSteps] = field(default_factory=dict)


def analyse_run(data: RunData) -> Analysis:
    report = empty_report([])
    report["streams"] = {stream.name: {} for stream in data.streams}
    found = find(Context(data.streams, data.digests, data.peers))
    report["findings"] = [finding.row(sum(stream.wall_s for stream in data.streams)) for finding in found]
    for add_section in SECTIONS:
        add_section(report, data)
    return Analysis(report, found, data.streams, {name: one.rank_steps() for name, one in data.peers.items()})


def analyse_trace(path: str, digest: Digest) -> Analysis:
    report, found = empty_report([]), find(Context([], {}, {}, trace=digest))
    report["findings"] = [finding.row() for finding in found]
    report["trace"] = {"path": path, "steps": digest.steps, **traced_work(digest)}
    return Analysis(report, found)
