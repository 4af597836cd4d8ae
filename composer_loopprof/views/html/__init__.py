"""The page as one self-contained file. The TensorBoard tab serves the same page."""

from base64 import b64encode
from contextlib import suppress
from datetime import datetime, timezone

from ...analysis.report import empty_report
from ...analysis.results import Analysis
from ...text import counted
from ..text import render_text
from .data import packed, page_data, title_of
from .document import document
from .traces import TraceLink, Unreadable, how_to_open, named_ranks, refusal, trace_links

# Each is read in full, which takes time even if it packs well.
MAX_EMBEDDED_CYCLES = 32
MAX_EMBEDDED_BYTES = 20 * 10**6
# Each takes as long as the report itself.
MAX_OTHER_RANKS = 2


def render_html(analysis: Analysis) -> str:
    run = analysis.report["run"]
    if run and (reason := refusal(run["folder"])):
        analysis = Analysis(empty_report([reason]))
    links = trace_links(analysis.report)
    others = _other_ranks(analysis)
    readable = [link for link in links if link.path]
    # The newest trace of each rank that a finding leads to must not be crowded out.
    newest = [next((link for link in readable if link.facts["rank"] == rank), None) for rank in others]
    parts = _embed(sorted(readable, key=lambda link: link not in (*readable[:1], *newest)))
    is_over = analysis.report.get("state") in (None, "finished")
    made = None if is_over else datetime.now(timezone.utc).isoformat(timespec="seconds")
    for name, one in {"page": analysis, **{f"page-{rank}": one for rank, one in others.items()}}.items():
        parts[name] = _part({**page_data(one, links), "made": made, "other_ranks": list(others)})
    return document(title_of(analysis), render_text(analysis), parts)


def _other_ranks(analysis: Analysis) -> dict[int, Analysis]:
    """Analyses the ranks that findings name, so that their evidence is in the file."""
    shown = analysis.report["run"] or analysis.report.get("trace")
    if not shown or not analysis.of_rank:
        return {}
    ranks = [
        rank for rank in named_ranks(analysis.report) if rank != shown["rank"] and rank in shown["ranks"]
    ]
    others = {}
    for rank in ranks[:MAX_OTHER_RANKS]:
        with suppress(ValueError, OSError):  # the folder may have changed since it was read
            others[rank] = analysis.of_rank(rank)
    return others


def _embed(cycles: list[TraceLink]) -> dict[str, str]:
    """Packs as many traces as fit, and notes why the others are absent. Drawings go before downloads."""
    drawings, downloads = {}, {}
    room = MAX_EMBEDDED_BYTES
    for position, cycle in enumerate(cycles):
        reason = "This file has no room for the trace."
        if position >= MAX_EMBEDDED_CYCLES:
            reason = f"This file holds only the first {counted(MAX_EMBEDDED_CYCLES, 'trace')} of the list."
        cycle.absence = f"{reason} The TensorBoard tab opens every trace. {how_to_open(cycle.path)}"
    for cycle in cycles[:MAX_EMBEDDED_CYCLES]:
        try:
            drawing, trace = map(_part, cycle.read())
        except Unreadable as error:
            cycle.absence = str(error)
            continue
        if len(drawing) <= room:
            room -= len(drawing)
            drawings[f"cycle-{cycle.id}"], downloads[f"trace-{cycle.id}"] = drawing, trace
            cycle.absence = ""
    for name, trace in downloads.items():
        if len(trace) <= room:
            room -= len(trace)
            drawings[name] = trace
    return drawings


def _part(content: object) -> str:
    # No name of the user's can close a tag from inside base64.
    return b64encode(packed(content)).decode()
