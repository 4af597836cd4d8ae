"""What two runs' reports differ in: their findings, their slow lines and their modules."""

from collections import defaultdict
from pathlib import PurePath
from typing import Any

from .compare import Comparison, judged
from .report import FindingRow, StreamReport
from .results import Analysis
from .streams import Stream

_LISTED = 10
# A line or a module is listed if it changed by this share of a step, and by this share of its own time.
_SHARE_OF_STEP, _SHARE_OF_ITSELF = 0.05, 0.25


def add_changes(comparison: Comparison, before: Analysis, after: Analysis) -> None:
    a, b = ({_identity(row): row for row in side.report["findings"]} for side in (before, after))
    gone = [row for key, row in a.items() if key not in b]
    comparison["findings"] = {
        "gone": gone,
        "new": [row for key, row in b.items() if key not in a],
        "still": [row for key, row in b.items() if key in a],
    }
    for stream in before.streams:
        if (compared := comparison["streams"].get(stream.name)) is None:
            continue
        reports = [side.report["streams"][stream.name] for side in (before, after)]
        work = [compared["work"][side] if compared["work"] else 1.0 for side in "ab"]
        least_s = _SHARE_OF_STEP * judged(compared)["a_s"]
        [later] = [one for one in after.streams if one.name == stream.name]
        compared["lines"] = _changed([_lines(stream), _lines(later)], work, least_s)
        modules = [_modules(report) for report in reports]
        # Modules are timed in a few traced steps, so a change counts only if all steps bear it out.
        phases = [row for name, row in compared["phases"].items() if name in ("forward", "backward")]
        is_steady = bool(phases) and all(row["verdict"] == "same" for row in phases)
        compared["modules"] = _changed(modules, work, least_s) if all(modules) and not is_steady else []
        step_s = stream.steady_s / stream.step_count
        expected = [row["expected_step_s"] for row in gone if row["stream"] == stream.name]
        gains = [1 - seconds / step_s for seconds in expected if seconds is not None]
        compared["predicted_gain"] = min(sum(gains), 1.0) if gains else None
        compared["measured_gain"] = -judged(compared)["change"]


def _identity(finding: FindingRow) -> tuple[Any, ...]:
    """Leaves out the line, which an edit moves."""
    return finding["kind"], finding["stream"], finding["subject"]


# For each line or module: what names it, and its seconds in a step.
_Parts = dict[Any, tuple[dict[str, Any], float]]


def _lines(stream: Stream) -> _Parts:
    """Leaves out start-up, as the phases that the lines are shown beside do."""
    names, seconds = {}, defaultdict[Any, float](float)
    steps = int((stream.is_step & ~stream.is_start_up).sum())
    for line in stream.samples.in_rows(~stream.is_start_up).lines():
        # By its text, since a fix moves lines, and is often made in a copy of the script.
        key = (line.function, line.source or (PurePath(line.file).name, line.line))
        names[key] = {"file": line.file, "line": line.line, "function": line.function, "source": line.source}
        seconds[key] += line.seconds / steps
    return {key: (name, seconds[key]) for key, name in names.items()}


def _modules(report: StreamReport) -> _Parts:
    return {
        row["name"]: ({"name": row["name"], "type": row["type"]}, row["forward_s"] + row["backward_s"])
        for row in report.get("modules") or []
    }


def _changed(sides: list[_Parts], work: list[float], least_s: float) -> list[dict[str, Any]]:
    rows = []
    for key, (name, _) in (sides[0] | sides[1]).items():
        a, b = (side[key][1] / each if key in side else None for side, each in zip(sides, work, strict=True))
        change = (b or 0) - (a or 0)
        if abs(change) >= max(least_s, _SHARE_OF_ITSELF * max(a or 0, b or 0)):
            rows.append({**name, "a_s": a, "b_s": b, "change_s": change})
    return sorted(rows, key=lambda row: -abs(row["change_s"]))[:_LISTED]
