"""The page as one self-contained file. The TensorBoard tab serves the same page."""

from base64 import b64encode
from datetime import datetime, timezone

from ...analysis.report import empty_report
from ...analysis.results import Analysis
from ...text import counted
from ..text import render_text
from .data import packed, page_data, title_of
from .document import document
from .traces import TraceLink, Unreadable, how_to_open, refusal, trace_links

# Each is read in full, which takes time even if it packs well.
MAX_EMBEDDED_CYCLES = 32
MAX_EMBEDDED_BYTES = 20 * 10**6


def render_html(analysis: Analysis) -> str:
    run = analysis.report["run"]
    if run and (reason := refusal(run["folder"])):
        analysis = Analysis(empty_report([reason]))
    links = trace_links(analysis.report)
    parts = _embed([link for link in links if link.path])
    is_over = analysis.report.get("state") in (None, "finished")
    made = None if is_over else datetime.now(timezone.utc).isoformat(timespec="seconds")
    parts["page"] = _part({**page_data(analysis, links), "made": made})
    return document(title_of(analysis.report), render_text(analysis.report, analysis.statuses), parts)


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
