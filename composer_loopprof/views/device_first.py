"""A stream's timings as the views show them: the GPU's where it set the pace, with the host's beside them."""

from typing import Any, cast

from ..analysis.report import StreamReport


def is_on_device(stream: StreamReport) -> bool:
    return "device" in stream.get("step", {})


def device_first(stream: StreamReport) -> StreamReport:
    """Puts the device's figures under the usual keys, and the host's total under `host_s`."""
    if not is_on_device(stream):
        return stream
    shown = {
        "step": _swapped(stream["step"]),
        "phases": {name: _swapped(row) for name, row in stream["phases"].items()},
        "callbacks": sorted(map(_swapped, stream["callbacks"]), key=lambda row: -row["total_s"]),
        "slowest_steps": [
            {**row, "seconds": row["device_s"], "host_s": row["seconds"]} for row in stream["slowest_steps"]
        ],
    }
    return cast(StreamReport, {**stream, **shown})


def _swapped(row: Any) -> dict[str, Any]:
    return {**row, **row.get("device", {}), "host_s": row["total_s"]}
