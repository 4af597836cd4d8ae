"""The traces that a page offers. A run folder may be someone else's, so its notes are not trusted."""

import hashlib
import os
import shlex
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ...analysis.report import Report, TraceRow
from ...store.names import RECORDS, is_inside, is_url
from ...text import ranges, storable
from ...traces import trace_file
from ...traces.digest import host_digest
from ...traces.folder import traces_in
from ...traces.tree import Tree
from .flames import module_flame, operator_flame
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

    def __post_init__(self) -> None:
        # Another run may write a trace of the same name and steps.
        written = self.path.stat().st_mtime_ns if self.path else None
        self.id = hashlib.sha256(repr((self.facts, self.path, written)).encode()).hexdigest()[:16]

    def read(self) -> tuple[dict[str, Any], bytes]:
        """What the page draws, and the trace itself. Only what parses as a trace gets out of here."""
        if self.path is None:
            raise Unreadable(self.absence)
        try:
            with self.path.open("rb") as file:
                content = trace_file.read_json(file, MAX_JSON_BYTES)
            trace = trace_file.parse(content)
            tree = Tree(trace.header, trace.events)
            # These come first, as the timeline renames events.
            summed_up, modules = host_digest(tree), module_flame(tree)
            timeline = trace_timeline(tree)
            flame = operator_flame(self.facts["stream"], summed_up, timeline["length"] / 1e6)
            return {"flame": flame, "modules": modules, "timeline": timeline}, content
        except (ValueError, TypeError, OSError, EOFError, zlib.error, msgspec.DecodeError) as error:
            raise Unreadable(storable(f"The trace cannot be read: {error}.")) from None


def how_to_open(trace: object) -> str:
    return storable(
        f"To see it, run `loopprof report {shlex.quote(str(trace))} --format html -o trace.html`."
    )


def refusal(folder: str) -> str | None:
    """Why a folder is not shown at all: some of its record, or of its plain traces, lies outside it."""
    records = Path(folder, RECORDS)
    for path in () if is_url(folder) else (records, *records.rglob("*"), *traces_in(Path(folder))):
        if path.is_symlink() and not is_inside(path, Path(folder)):
            return f"{path.relative_to(folder)} is a link out of the run folder, so the run is not shown."
    return None


def trace_links(report: Report, log_folder: str | None = None) -> list[TraceLink]:
    """Lists the traces: those of the shown rank first, and of each rank the newest first.

    Only those inside the run folder may be read or, in TensorBoard, those inside its log folder.
    """
    if (plain := report.get("trace")) and report["traces"]:
        traces = _in_order(report, plain["rank"])
        return [_link(trace, os.path.expanduser(plain["path"]), log_folder) for trace in traces]
    if plain:
        path = Path(plain["path"])
        return [TraceLink({"stream": "trace", "rank": plain["rank"], "file": storable(path.name)}, path)]
    run = report["run"]
    if run is None:
        return []
    return [_link(trace, run["folder"], log_folder) for trace in _in_order(report, run["rank"])]


def named_ranks(report: Report) -> list[int]:
    """Gives the ranks that findings name, that of the first finding first."""
    return list(dict.fromkeys(row["rank"] for row in report["findings"] if row["rank"] is not None))


def _in_order(report: Report, shown_rank: int) -> list[TraceRow]:
    wanted = {shown_rank, *named_ranks(report)}
    listed = report["traces"][::-1]
    listed.sort(key=lambda trace: (trace["rank"] not in wanted, trace["rank"]))
    return sorted(listed[:MAX_LISTED], key=lambda trace: (trace["rank"] != shown_rank, trace["rank"]))


def _link(trace: TraceRow, location: str, log_folder: str | None) -> TraceLink:
    steps = trace["steps"]
    facts = {**trace, "steps": ranges(steps), "first": min(steps, default=0), "last": max(steps, default=-1)}
    del facts["path"]
    path, folder = Path(trace["path"]), Path(location)
    if is_url(location) and is_url(trace["path"]):
        return TraceLink(facts, None, storable(f"The trace is in remote storage, at {trace['path']}."))
    if log_folder and not is_inside(path, folder):
        folder = Path(log_folder)
    if is_url(location) or not is_inside(path, folder) or not path.is_file():
        reason = f"The trace is not a file inside the {'log' if log_folder else 'run'} folder."
        return TraceLink(facts, None, f"{reason} {how_to_open(path)}")
    return TraceLink({**facts, "file": storable(path.resolve().relative_to(folder.resolve()))}, path)
