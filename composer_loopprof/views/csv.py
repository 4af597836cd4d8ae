"""The report's timings as one table."""

import csv
import io
from collections.abc import Iterator
from typing import Any

from ..analysis.report import Report, Stats, StreamReport
from ..text import printable

_DEVICE_KEYS = ("total_s", "share", "mean_s", "p50_s", "p95_s", "p99_s", "max_s", "max_step")
_HOST_COLUMNS = ("stream", "kind", "name", "event", "phase", *Stats.__annotations__, "share")
_COLUMNS = (*_HOST_COLUMNS, *(f"device_{key}" for key in _DEVICE_KEYS), "value")


def render_csv(report: Report) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    streams = {"": report["trace"]} if "trace" in report else report["streams"]
    for name, stream in streams.items():
        for row in _rows(stream):
            row |= {f"device_{key}": value for key, value in row.get("device", {}).items()}
            writer.writerow({key: _as_text(value) for key, value in {**row, "stream": name}.items()})
    for one in report.get("collectives") or ():
        for kind, seconds in (("collective_transfer", one["transfer_s"]), ("collective_wait", one["wait_s"])):
            writer.writerow(
                {"kind": kind, "name": _as_text(one["name"]), "count": one["count"], "total_s": seconds}
            )
    for row in _job_rows(report):
        writer.writerow({key: _as_text(value) for key, value in row.items()})
    return text.getvalue()


def _rows(stream: StreamReport) -> Iterator[dict[str, Any]]:
    if "step" in stream:
        yield {"kind": "step", "name": "step", **stream["step"]}
    phases = stream.get("phases", {}).items()
    yield from _by_device_time({"kind": "phase", "name": name, "phase": name, **row} for name, row in phases)
    calls = [stream.get("callbacks", []), stream.get("markers", []), stream.get("between_events", [])]
    for kind, rows in zip(("callback", "marker", "between_events"), calls, strict=True):
        yield from _by_device_time(
            {"kind": kind, **row, "share": row["total_s"] / stream["wall_s"]} for row in rows
        )
    for line in stream.get("hot_lines", []):
        yield {
            "kind": f"{line['process']}_line",
            "name": f"{line['file']}:{line['line']} in {line['function']}: {line['source'] or ''}".rstrip(
                ": "
            ),
            "event": line["calls"],
            "phase": line["phase"],
            "total_s": line["seconds"],
            "share": line["seconds"] / stream["wall_s"],
        }
    for kind, work in (("operator", stream["operators"]), ("kernel", stream["kernels"])):
        yield from ({"kind": kind, **row, "total_s": row["self_s"]} for row in work)
    yield from _model_rows(stream)
    if gpu := stream["gpu"]:
        parts = {"busy": gpu["busy_s"], "copy": gpu["copy_s"], "idle": gpu["idle_s"]}
        parts["exposed_communication"] = gpu["exposed_communication_s"]
        if "carried_over_s" in gpu:
            parts["carried_over"] = gpu["carried_over_s"]
        for kind, times in (("gpu", parts), ("gpu_idle", gpu.get("idle_causes", {}))):
            yield from ({"kind": kind, "name": name, "total_s": seconds} for name, seconds in times.items())


def _model_rows(stream: StreamReport) -> Iterator[dict[str, Any]]:
    for name, value in stream.get("throughput", {}).items():
        if value is not None:
            yield {"kind": "throughput", "name": name, "value": value}
    for module in stream.get("modules", []):
        row = {"kind": "module", "name": module["name"] or "(model)", "event": module["type"]}
        yield {**row, "phase": "forward", "mean_s": module["forward_s"]}
        yield {**row, "phase": "backward", "mean_s": module["backward_s"]}
        if module["flops"]:
            yield {**row, "kind": "module_flops", "value": module["flops"]}
    for rate in stream["flop_count"]["rates"] if "flop_count" in stream else ():
        row = {"kind": "operator_rate", "name": rate["name"], "event": rate["shapes"]}
        yield {**row, "count": rate["count"], "total_s": rate["seconds"], "value": rate["flops_per_s"]}


def _job_rows(report: Report) -> Iterator[dict[str, Any]]:
    for one in report.get("compiles") or ():
        row = {"kind": "compile", "stream": one["stream"], "name": one["reason"]}
        yield {**row, "count": 1, "total_s": one["seconds"], "min_step": one["step"], "max_step": one["step"]}
    if lifetime := report.get("lifetime"):
        for name, seconds in lifetime["parts"].items():
            yield {
                "kind": "lifetime",
                "name": name,
                "total_s": seconds,
                "share": seconds / lifetime["wall_s"],
            }


def _by_device_time(rows: Iterator[dict[str, Any]]) -> list[dict[str, Any]]:
    """Puts the largest first. Rows without device time keep their order."""
    return sorted(rows, key=lambda row: -row["device"]["total_s"] if "device" in row else 0)


def _as_text(value: object) -> object:
    """Keeps a name as text, where a spreadsheet would run it as a formula."""
    if not isinstance(value, str):
        return value
    return "'" + printable(value) if value.lstrip().startswith(("=", "+", "-", "@")) else printable(value)
