"""The report's timings as one table."""

import csv
import io
from collections.abc import Iterator
from typing import Any

from ..analysis.report import MemoryRow, Report, Stats, StreamReport, streams_in
from ..analysis.sections import tables_of
from ..analysis.tables import Table
from ..text import printable

_DEVICE_KEYS = ("total_s", "share", "mean_s", "p50_s", "p95_s", "p99_s", "max_s", "max_step")
_HOST_COLUMNS = ("stream", "kind", "name", "event", "phase", *Stats.__annotations__, "share")
_COLUMNS = (*_HOST_COLUMNS, *(f"device_{key}" for key in _DEVICE_KEYS), "value")


def render_csv(report: Report) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for row in _all_rows(report):
        row |= {f"device_{key}": value for key, value in row.get("device", {}).items()}
        writer.writerow({key: _as_text(value) for key, value in row.items()})
    return text.getvalue()


def _all_rows(report: Report) -> Iterator[dict[str, Any]]:
    for name, stream in streams_in(report):
        yield from ({**row, "stream": name} for row in _rows(stream))
    for name in (*report["streams"], None):
        for table in tables_of(report, name):
            yield from _table_rows(table)
    if memory := report.get("memory"):
        yield from _memory_rows(memory)
    if lifetime := report.get("lifetime"):
        for part, seconds in lifetime["parts"].items():
            yield {
                "kind": "lifetime",
                "name": part,
                "total_s": seconds,
                "share": seconds / lifetime["wall_s"],
            }


def _memory_rows(memory: MemoryRow) -> Iterator[dict[str, Any]]:
    for name, value in memory.items():
        if isinstance(value, int):
            phase = memory["phase"] if name == "peak_bytes" else None
            yield {"kind": "memory", "name": name, "event": memory["device"], "phase": phase, "value": value}
    whole = memory["peak_bytes"] or 1
    for part, size in memory["parts"].items():
        yield {"kind": "memory_part", "name": part, "share": size / whole, "value": size}
    for source in memory["sources"]:
        module, where, size = source["module"], source["where"], source["bytes"]
        yield {
            "kind": "memory_source",
            "name": "(model)" if module == "" else module,
            "event": where and f"{where['file']}:{where['line']} in {where['function']}",
            "share": size / whole,
            "value": size,
        }


def _table_rows(table: Table) -> Iterator[dict[str, Any]]:
    for row in table.rows:
        for kind, keys in table.csv.items():
            cells = {column: row[key] for column, key in keys.items()}
            yield {"stream": row.get("stream", table.stream), "kind": kind, **cells}


def _rows(stream: StreamReport) -> Iterator[dict[str, Any]]:
    if "step" in stream:
        yield {"kind": "step", "name": "step", **stream["step"], "value": stream["step_s"]}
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
    for row in stream["operators"]:
        yield {"kind": "operator", **row, "total_s": row["self_s"]}
    for kernel in stream["kernels"]:
        origin = " in ".join(filter(None, (kernel["operator"], kernel["module"])))
        yield {"kind": "kernel", **kernel, "event": origin, "total_s": kernel["self_s"]}
    yield from _model_rows(stream)
    if gpu := stream["gpu"]:
        parts = {"busy": gpu["busy_s"], "copy": gpu["copy_s"], "idle": gpu["idle_s"]}
        parts["exposed_communication"] = gpu["exposed_communication_s"]
        if "carried_over_s" in gpu:
            parts["carried_over"] = gpu["carried_over_s"]
        causes, classes = gpu.get("idle_causes", {}), gpu.get("kernel_classes", {})
        for kind, times in (("gpu", parts), ("gpu_idle", causes), ("kernel_class", classes)):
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


def _by_device_time(rows: Iterator[dict[str, Any]]) -> list[dict[str, Any]]:
    """Puts the largest first. Rows without device time keep their order."""
    return sorted(rows, key=lambda row: -row["device"]["total_s"] if "device" in row else 0)


def _as_text(value: object) -> object:
    """Keeps a name as text, where a spreadsheet would run it as a formula."""
    if not isinstance(value, str):
        return value
    return "'" + printable(value) if value.lstrip().startswith(("=", "+", "-", "@")) else printable(value)
