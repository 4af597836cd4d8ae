"""The traces that a page offers. A run folder may be someone else's, so its notes are not trusted."""

import hashlib
import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ...analysis.report import Report, TraceRow
from ...store.names import RECORDS, is_inside, is_url
from ...text import ranges, storable
from ...traces import trace_file
from ...traces.digest import digest
from ...traces.folder import traces_in
from .flames import cycle_flame
from .timelines import trace_timeline

MAX_LISTED = 500
MAX_JSON_BYTES = 500 * 10**6


class Unreadable(ValueError):
    pass


@dataclass
class TraceLink:
    """A trace that the page lists. `path` is None if it may not be read, and `absence` then says why."""

    facts: dict[str, Any]
    path: Path | None
    absence: str = ""

    @property
    def id(self) -> str:
        return hashlib.sha256(repr((self.facts, self.path)).encode()).hexdigest()[:16]

    def read(self) -> tuple[dict[str, Any], bytes]:
        """What the page draws, and the trace itself. Only what parses as a trace gets out of here."""
        if self.path is None:
            raise Unreadable(self.absence)
        try:
            with self.path.open("rb") as file:
                content = trace_file.read_json(file, MAX_JSON_BYTES)
            trace = trace_file.parse(content)
            flame = cycle_flame(self.facts["stream"], digest(trace))
            return {"flame": flame, "timeline": trace_timeline(trace)}, content
        except (ValueError, TypeError, OSError, EOFError, zlib.error, msgspec.DecodeError) as error:
            raise Unreadable(storable(f"The trace cannot be read: {error}.")) from None


def refusal(folder: str) -> str | None:
    """Why a folder is not shown at all: some of its record, or of its plain traces, lies outside it."""
    records = Path(folder, RECORDS)
    for path in () if is_url(folder) else (records, *records.rglob("*"), *traces_in(Path(folder))):
        if path.is_symlink() and not is_inside(path, Path(folder)):
            return f"{path.relative_to(folder)} is a link out of the run folder, so the run is not shown."
    return None


def trace_links(report: Report) -> list[TraceLink]:
    """Lists the traces: those of the shown rank first, and of each rank the newest first."""
    if (plain := report.get("trace")) and report["traces"]:
        traces = _in_order(report["traces"], plain["rank"])
        return [_link(trace, os.path.expanduser(plain["path"])) for trace in traces]
    if plain:
        path = Path(plain["path"])
        return [TraceLink({"stream": "trace", "file": storable(path.name)}, path)]
    run = report["run"]
    if run is None:
        return []
    return [_link(trace, run["folder"]) for trace in _in_order(report["traces"], run["rank"])]


def _in_order(traces: list[TraceRow], shown_rank: int) -> list[TraceRow]:
    newest_first = traces[::-1]
    newest_first.sort(key=lambda trace: (trace["rank"] != shown_rank, trace["rank"]))
    return newest_first[:MAX_LISTED]


def _link(trace: TraceRow, location: str) -> TraceLink:
    facts = {**trace, "steps": ranges(trace["steps"])}
    del facts["path"]
    path, folder = Path(trace["path"]), Path(location)
    if is_url(location) and is_url(trace["path"]):
        return TraceLink(facts, None, storable(f"The trace is in remote storage, at {trace['path']}."))
    if is_url(location) or not is_inside(path, folder) or not path.is_file():
        return TraceLink(facts, None, "The trace is not a file inside the run folder, so it is not shown.")
    return TraceLink({**facts, "file": storable(path.resolve().relative_to(folder.resolve()))}, path)
