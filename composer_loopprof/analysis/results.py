"""The analysis of a run or of plain traces: its sections and its findings, put together."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from ..traces.digest import Digest
from .collectives import collective_rows
from .findings import find
from .findings.base import Context, Finding
from .hangs import Hang
from .limit import Limit, limits_of
from .memory.of_a_job import memory_of_run, memory_of_traces
from .memory.peak import Memory
from .plain_traces import PlainTraces
from .ranks import RankSteps
from .report import FindingRow, Report, TraceRow, empty_report
from .run import RunData
from .sections import SECTIONS
from .sections.kernel_rules import unchecked_in
from .sections.model import model_work
from .sections.operators import trace_warnings, traced_work
from .sections.roofline import roofline_of
from .shortage import Shortage
from .status import RankStatus
from .streams import Stream


@dataclass
class Analysis:
    """The report, and the detail behind it that only the page and a comparison need."""

    report: Report
    findings: list[Finding] = field(default_factory=list)
    streams: list[Stream] = field(default_factory=list)
    ranks: dict[str, RankSteps] = field(default_factory=dict)
    digests: dict[str, Digest] = field(default_factory=dict)
    statuses: list[RankStatus] = field(default_factory=list)
    # When the run began, exactly. Unlike its number or its name, that tells it from any other.
    started: float | None = None
    memory: Memory | None = None
    snapshot: str | None = None  # the file, if the report is on nothing but a snapshot
    dumps: tuple[str, list[int]] | None = None  # the folder and its ranks, for flight recorder dumps
    traces: PlainTraces | None = None  # the files, if they have no run record
    limits: dict[str, Limit] = field(default_factory=dict)  # by stream
    hang: Hang | None = None
    shortage: Shortage | None = None
    # Analyses the same run or traces for another rank.
    of_rank: Callable[[int], "Analysis"] | None = None


def analyse_run(data: RunData, gpu_memory: int | None = None) -> Analysis:
    report = empty_report([])
    report["streams"] = {stream.name: {} for stream in data.streams}
    memory = memory_of_run(data, gpu_memory)
    pairs, limits = _findings(data, memory)
    found, report["findings"] = [finding for finding, _ in pairs], [row for _, row in pairs]
    if memory and (shortage := data.shortage) and shortage.trains and not gpu_memory:
        # The step that failed has the last word on what fits.
        fits = (one.fix["value"] for one in found if one.fix and one.fix["id"] == "batch_size")
        memory.batch, memory.largest_batch = memory.batch or shortage.batch, next(map(int, fits), None)
    report["memory"] = memory.row() if memory else None
    for add_section in SECTIONS:
        add_section(report, data)
    ranks = {name: one.rank_steps() for name, one in data.peers.items()}
    return Analysis(
        report,
        found,
        data.streams,
        ranks,
        data.digests,
        data.statuses,
        data.run.started,
        memory,
        limits=limits,
        hang=data.hang,
        shortage=data.shortage,
    )


def _findings(
    data: RunData, memory: Memory | None
) -> tuple[list[tuple[Finding, FindingRow]], dict[str, Limit]]:
    """Has a scope of its own, so that the context's long series are freed before the sections begin."""
    context = Context(data.streams, data.digests, data.peers, collectives=data.collectives, memory=memory)
    context.hang = data.hang
    context.streams_of_rank, context.shortage = data.streams_of_rank, data.shortage
    pairs = find(context)
    return pairs, limits_of(context, [finding for finding, _ in pairs])


def analyse_traces(traces: PlainTraces, gpu_memory: int | None = None) -> Analysis:
    digest = traces.digest
    report = empty_report([*traces.warnings, *trace_warnings(digest)])
    memory = memory_of_traces(traces, gpu_memory)
    report["memory"] = memory.row() if memory else None
    context = Context([], {}, {}, trace=digest, collectives={"": traces.collectives}, memory=memory)
    pairs = find(context)
    found, report["findings"] = [finding for finding, _ in pairs], [row for _, row in pairs]
    report["damage"] = traces.damage
    report["not_checked"] = list(unchecked_in(digest, is_run=False))
    report["collectives"] = collective_rows(traces.collectives)
    report["trace"] = {"path": traces.location, "rank": traces.rank, "ranks": traces.ranks}
    report["trace"].update(
        {"steps": digest.steps, **traced_work(digest), **model_work(digest), **roofline_of(digest)}
    )
    report["traces"] = [
        TraceRow(path=file.path, stream="trace", rank=rank, steps=file.steps, partial=False, reason="")
        for rank, file in traces.files
        if file.path != traces.location
    ]
    return Analysis(
        report,
        found,
        digests={"trace": digest},
        memory=memory,
        traces=traces,
        limits=limits_of(context, found),
        of_rank=partial(_analyse_traces_of, traces, gpu_memory),
    )


def _analyse_traces_of(traces: PlainTraces, gpu_memory: int | None, rank: int) -> Analysis:
    return analyse_traces(traces.of_rank(rank), gpu_memory)
