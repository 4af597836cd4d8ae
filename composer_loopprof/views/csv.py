"""The report's timings as one table."""

import csv
import io
from collections.abc import Iterator
from typing import Any

from ..analysis.report import Report
from ..analysis.stats import STATS_KEYS
from ..words import printable

_COLUMNS = ("stream", "kind", "name", "event", "phase", *STATS_KEYS, "share", "device_total_s")
_LISTS = {"callbacks": "callback", "markers": "marker", "between_events": "between_events"}


def render_csv(report: Report) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    streams = {"": report["trace"]} if "trace" in report else report["streams"]
    for name, stream in streams.items():
        for row in _rows(stream):
            writer.writerow({key: _as_text(value) for key, value in {**row, "stream": name}.items()})
    return text.getvalue()


def _rows(stream: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if "step" in stream:
        yield {"kind": "step", "name": "step", **stream["step"]}
    for name, row in stream.get("phases", {}).items():
        yield {
            "kind": "phase",
            "name": name,
            "phase": name,
            **row,
            "device_total_s": row.get("device", {}).get("total_s"),
        }
    for key, kind in _LISTS.items():
        yield from (
            {"kind": kind, **row, "share": row["total_s"] / stream["wall_s"]} for row in stream.get(key, ())
        )
    for kind in ("operator", "kernel"):
        yield from ({"kind": kind, **row, "total_s": row["self_s"]} for row in stream[f"{kind}s"])


def _as_text(value: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    if not isinstance(value, str):
        return value
    return "'" + printable(value) if value.lstrip().startswith(("=", "+", "-", "@")) else printable(value)
