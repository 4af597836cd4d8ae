"""Two runs side by side, as text. The page shows the same sentences and rows."""

from pathlib import PurePath
from typing import Any

from ..analysis.compare import Comparison, failures
from ..analysis.compare.series import judged
from ..text import counted, duration, size
from .memory import PART_NAMES
from .tables import join_sections, notices, paragraph, seconds, table

_CALLBACKS = 8
# Rows that are a smaller part of the step in both runs are left out.
_LEAST_SHARE = 0.005
# Of the GPU's changes, those are named that are this much of the step's, and of the step itself.
_NAMED_SHARE, _NAMED_SHARE_OF_STEP, _MOST_NAMED = 0.2, 0.02, 3
_VERDICTS = {
    "same": "no change beyond noise",
    "unknown": "not judged under unequal load",
    "slower": "B is slower",
    "faster": "B is faster",
}
FINDINGS = {"gone": "Findings that are gone", "new": "New findings", "still": "Findings that remain"}

Rows = list[tuple[str, dict[str, Any]]]


def render_comparison(comparison: Comparison) -> str:
    sections = [[*paragraph(f"A: {comparison['a']}"), *paragraph(f"B: {comparison['b']}")]]
    sections.append(notices(comparison["warnings"]))
    for name, stream in comparison["streams"].items():
        sections.append([line for text in sentences(name, stream) for line in paragraph(text)])
        sections += [_table(title, rows) for title, rows in tables(stream).items()]
    sections.append(paragraph(peak_change(comparison)))
    for title, found in finding_lists(comparison).items():
        texts = (f"{row['kind']}: {row['evidence']} {row.get('reason', '')}" for row in found)
        sections.append([title, *(line for text in texts for line in paragraph(text, "  - ", "    "))])
    sections.append(paragraph(gate(comparison)))
    return join_sections(sections)


def finding_lists(comparison: Comparison) -> dict[str, list[Any]]:
    """Gives the lists that have findings, by title."""
    findings = comparison["findings"]
    lists = {title: findings[key] for key, title in FINDINGS.items()}
    for side in "BA":
        unchecked = [row for row in findings["not_checked"] if row["not_checked_in"] == side]
        lists[f"Findings that were not checked in {side}"] = unchecked
    return {title: rows for title, rows in lists.items() if rows}


def gate(comparison: Comparison) -> str:
    if (limit := comparison["fail_above_percent"]) is None:
        return ""
    if comparison["flaws"]:
        return f"Failed: {', and '.join(comparison['flaws'])}."
    streams = comparison["streams"]
    ways = {"slower": "is slower by", "stalls": "has new stalls that cost"}
    if failed := [f"{n} {ways[way]}" for n in comparison["failed"] for way in failures(streams[n], limit)]:
        return f"Failed: {', and '.join(f'{text} more than {limit:g}%' for text in failed)}."
    if unknown := [name for name, stream in streams.items() if stream["verdict"] == "unknown"]:
        return f"Not judged: the load on the machine was unequal in {', '.join(unknown)}. That fails no gate."
    text, peak = f"Passed: nothing is clearly slower by more than {limit:g}%.", comparison["memory"]
    if peak and 100 * peak["change_bytes"] > max(limit, 100 * _LEAST_SHARE) * peak["a_bytes"]:
        text += f" The peak of memory is {size(peak['change_bytes'])} higher, which fails no gate."
    return text


def peak_change(comparison: Comparison) -> str:
    if not (peak := comparison["memory"]):
        return ""
    least = _LEAST_SHARE * max(peak["a_bytes"], peak["b_bytes"])
    if abs(peak["change_bytes"]) <= least:
        return f"Memory: the peak stays at {size(peak['b_bytes'])}."

    def both(row: dict[str, int]) -> str:
        return f"{size(row['a_bytes'])} -> {size(row['b_bytes'])}"

    moved = sorted(peak["parts"].items(), key=lambda item: -abs(item[1]["change_bytes"]))
    parts = [f"{PART_NAMES.get(n, n)} {both(row)}" for n, row in moved if abs(row["change_bytes"]) > least]
    share = f" ({peak['change_bytes'] / peak['a_bytes']:+.1%})" if peak["a_bytes"] else ""
    return f"Memory: the peak goes {both(peak)}{share}{': ' * bool(parts)}{', '.join(parts)}."


def sentences(name: str, stream: dict[str, Any]) -> list[str]:
    """Gives a stream's verdict, what it was judged by, and the gain beside its prediction."""
    row, unit = judged(stream), _unit(stream)
    change = f"{row['change']:+.1%}, noise {row['noise_s'] / row['a_s']:.1%}"
    text = f"{name}: {_VERDICTS[stream['verdict']]}, {_from_to(row)} a {unit} ({change})."
    # The lowest rank is the default, and a change that shows there may be every rank's.
    rank = f" on rank {stream['b_rank']}" if stream["a_rank"] == stream["b_rank"] != 0 else ""
    found = [text + (f" Main cause: {stream['cause']}{rank}." if stream["cause"] else "")]
    found += filter(None, (_ranks(stream), _on_the_gpu(stream), _stalls(stream)))
    step_times = f"{duration(stream['a_step_s'])} -> {duration(stream['b_step_s'])}"
    if work := stream["work"]:
        a, b = (f"{work[side]:,.1f}".removesuffix(".0") for side in "ab")
        found.append(
            f"It is judged by the {unit}, because a step has {a} {unit}s in A and {b} in B. "
            f"A step takes {step_times}."
        )
    elif any(abs(stream[f"{side}_step_s"] - stream[f"{side}_s"]) > stream["noise_s"] for side in "ab"):
        found.append(f"That leaves out each run's few longest times. With them, a step takes {step_times}.")
    if (predicted := stream["predicted_gain"]) is not None and stream["measured_gain"] is not None:
        found.append(
            f"The findings that are gone predicted a gain of {predicted:.0%}; "
            f"{stream['measured_gain']:.0%} was measured."
        )
    return found


def _from_to(row: dict[str, Any]) -> str:
    return f"{duration(row['a_s'])} -> {duration(row['b_s'])}"


def _ranks(stream: dict[str, Any]) -> str:
    a, b, count = stream["a_rank"], stream["b_rank"], stream["b_ranks"]
    if a != b:
        return f"The figures are those of each run's slowest rank: rank {a} in A, and rank {b} in B."
    if stream["a_ranks"] != stream["b_ranks"]:
        return f"The figures are those of rank {a}."
    if count == 1:
        return ""
    which = "Both" if count == 2 else f"All {count:,}"
    return f"{which} ranks were compared, and the figures are those of rank {a}."


def _gpu_rows(stream: dict[str, Any]) -> Rows:
    if not (gpu := stream["gpu"]):
        return []
    kernels = [(f"{name} kernels", row) for name, row in gpu["kernel_classes"].items()]
    return [*kernels, ("memory copies", gpu["copies"]), ("idle time", gpu["idle"])]


def _on_the_gpu(stream: dict[str, Any]) -> str:
    """Names the kernel classes, or the idle time, that changed most the way the step did."""
    step = judged(stream)
    if stream["verdict"] not in ("slower", "faster"):
        return ""
    shares = [(row["change_s"] / step["change_s"], name, row) for name, row in _gpu_rows(stream)]
    least = max(_NAMED_SHARE, _NAMED_SHARE_OF_STEP / abs(step["change"]))
    largest = sorted((one for one in shares if one[0] >= least), key=lambda one: -one[0])[:_MOST_NAMED]
    listed = " and in ".join(f"{name} ({_from_to(row)})" for _, name, row in largest)
    return f"On the GPU, the change is mainly in {listed}." if listed else ""


def _stalls(stream: dict[str, Any]) -> str:
    if not (stalls := stream["new_stalls"]):
        return ""
    text = f"B has {counted(stalls['count'], 'stall')}, mainly in {stalls['phase']}"
    if stalls["is_checked_in_a"]:
        return f"{text}. Beyond those of A, stalls add {stalls['share']:.0%} to its time."
    return f"{text}, for {stalls['share']:.0%} of A's time. A ends before the first, so that fails no gate."


def tables(stream: dict[str, Any]) -> dict[str, Rows]:
    """Gives a stream's tables by title, with the largest change first."""
    least_s, unit = _LEAST_SHARE * judged(stream)["a_s"], _unit(stream)
    named = {
        "phase": [(name, judged(row)) for name, row in stream["phases"].items()],
        "callback": [(row["name"], judged(row)) for row in stream["callbacks"]],
        "GPU (traced)": _gpu_rows(stream),
        "operator": [(row["name"], row) for row in stream["operators"]],
        "line (sampled)": [(_line(row), row) for row in stream["lines"]],
        "module (traced)": [(f"{row['name'] or 'model'} ({row['type']})", row) for row in stream["modules"]],
    }
    shown = {}
    for title, rows in named.items():
        rows = [(name, row) for name, row in rows if max(row["a_s"] or 0, row["b_s"] or 0) >= least_s]
        rows.sort(key=lambda item: -abs(item[1]["change_s"]))
        if rows:
            shown[f"{title}, per {unit}"] = rows[:_CALLBACKS] if title == "callback" else rows
    return shown


def cells(row: dict[str, Any]) -> list[str]:
    """Gives A, B, the change, the noise and the verdict. Only phases and callbacks have the last two."""
    return [
        seconds(row["a_s"]),
        seconds(row["b_s"]),
        ("+" if row["change_s"] > 0 else "") + duration(row["change_s"]),
        seconds(row.get("noise_s")),
        row["verdict"] if row.get("verdict") in ("slower", "faster") else "",
    ]


def _unit(stream: dict[str, Any]) -> str:
    return str(stream["work"]["unit"]) if stream["work"] else "step"


def _line(row: dict[str, Any]) -> str:
    return f"{PurePath(row['file']).name}:{row['line']} {row['source'] or row['function']}"


def _table(title: str, rows: Rows) -> list[str]:
    body = [[name, *cells(row)] for name, row in rows]
    return table([title, "A", "B", "change", "noise", ""], body, left=(0, 5))
