"""The report's timings as one table."""

import csv
import io
from collections.abc import Iterator
from typing import Any

from ..analysis.report import Report, Stats, StreamReport
from ..text import printable

_COLUMNS = ("stream", "kind", "name", "event", "phase", *Stats.__annotations__, "share", "device_total_s")


def render_csv(report: Report) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    streams = {"": report["trace"]} if "trace" in report else report["streams"]
    for name, stream in streams.items():
        for row in _rows(stream):
            writer.writerow({key: _as_text(value) for key, value in {**row, "stream": name}.items()})
    return text.getvalue()


def _rows(stream: StreamReport) -> Iterator[dict[str, Any]]:
    if "step" in stream:
        yield {"kind": "step", "name": "step", **stream["step"]}
    for name, phase in stream.get("phases", {}).items():
        device_s = phase["device"]["total_s"] if "device" in phase else None
        yield {"kind": "phase", "name": name, "phase": name, **phase, "device_total_s": device_s}
    calls = [stream.get("callbacks", []), stream.get("markers", []), stream.get("between_events", [])]
    for kind, rows in zip(("callback", "marker", "between_events"), calls, strict=True):
        yield from ({"kind": kind, **row, "share": row["total_s"] / stream["wall_s"]} for row in rows)
    for kind, work in (("operator", stream["operators"]), ("kernel", stream["kernels"])):
        yield from ({"kind": kind, **row, "total_s": row["self_s"]} for row in work)


def _as_text(value: object) -> object:
    """Keeps a name as text, where a spreadsheet would run it as a formula."""
    if not isinstance(value, str):
        return value
    return "'" + printable(value) if value.lstrip().startswith(("=", "+", "-", "@")) else printable(value)
