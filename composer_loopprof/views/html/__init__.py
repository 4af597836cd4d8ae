"""The page as one self-contained file. The TensorBoard tab serves the same page."""

from base64 import b64encode

from ...analysis.ranks import RankSteps
from ...analysis.report import Report, empty_report
from ...analysis.streams import Stream
from ..text import render_text
from .data import packed, page_data, title_of
from .document import document
from .traces import Cycle, Unreadable, cycles_of, refusal

MAX_EMBEDDED_CYCLES = 8
MAX_EMBEDDED_BYTES = 20 * 10**6


def render_html(report: Report, streams: list[Stream], ranks: dict[str, RankSteps]) -> str:
    if report["run"] and (reason := refusal(report["run"]["folder"])):
        report, streams, ranks = empty_report([reason]), [], {}
    cycles = cycles_of(report)
    parts = _embed([cycle for cycle in cycles if cycle.path])
    parts["page"] = _part(page_data(report, streams, ranks, cycles))
    return document(title_of(report), render_text(report), parts)


def _embed(cycles: list[Cycle]) -> dict[str, str]:
    """Drawings come before downloads, which are several times as large. A cycle left out is told why."""
    drawings, downloads = {}, {}
    room = MAX_EMBEDDED_BYTES
    for cycle in cycles:
        cycle.absence = "This file has no room for the trace. The TensorBoard tab opens every trace."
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
