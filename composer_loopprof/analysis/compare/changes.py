"""The lines, modules and operators whose time changed, and the peak of memory."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

from ...text import without_numbers
from ...traces.digest import Digest
from ..modules import Folded, fold, parts_of
from ..report import ModuleRow
from ..results import Analysis
from ..samples import Line
from ..streams import Stream
from .series import Change, judged, work_of

_LISTED = 10
# A part is listed if it changed by this share of a step, and by this share of its own time.
_SHARE_OF_STEP, _SHARE_OF_ITSELF = 0.05, 0.25
# One of several like layers is named if it has this much of their change.
_MOST = 0.75

# For each line or operator: what names it, and its seconds in a step.
_Parts = dict[Any, tuple[dict[str, Any], float]]


def changed_lines(compared: Change, streams: Sequence[Stream]) -> list[Change]:
    """Lists none unless both runs were sampled, or every line of the one would seem to be gone."""
    are_sampled = all(len(stream.record.tables["stack_samples"]) for stream in streams)
    return _changed(compared, [sampled_lines(stream) for stream in streams]) if are_sampled else []


def line_key(line: Line) -> tuple[str, str]:
    """Identifies a line by its text, since a fix moves lines, and is often made in a copy of the script."""
    return line.function, line.source or f"{PurePath(line.file).name}:{line.line}"


def sampled_lines(stream: Stream) -> _Parts:
    """Takes the usual steps and the time between steps, as the phases beside the lines do."""
    names, seconds = {}, defaultdict[Any, float](float)
    between = ~stream.is_step & ~stream.is_start_up
    for rows, steps in ((stream.is_usual, int(stream.is_usual.sum())), (between, stream.step_count)):
        for line in stream.stacks.in_rows(rows).lines():
            key = line_key(line)
            names[key] = {name: getattr(line, name) for name in ("file", "line", "function", "source")}
            seconds[key] += line.seconds / max(steps, 1)
    return {key: (name, seconds[key]) for key, name in names.items()}


def changed_operators(compared: Change, digests: Sequence[Digest]) -> list[Change]:
    sides: list[_Parts] = []
    for digest in digests:
        seconds = defaultdict[str, float](float)
        for row in digest.operators:
            seconds[row.name] += row.self_s / digest.steps
        sides.append({name: ({"name": name}, own_s) for name, own_s in seconds.items()})
    return _changed(compared, sides) if all(sides) else []


def _changed(compared: Change, sides: list[_Parts]) -> list[Change]:
    a, b = sides
    # A line whose function was renamed is the same line.
    old = {key[1]: key for key in a.keys() - b.keys() if isinstance(key, tuple)}
    b = {(key if key in a else old.pop(key[1], key)): part for key, part in b.items()} if old else b
    rows = (
        _row(compared, name, [side[key][1] if key in side else None for side in (a, b)])
        for key, (name, _) in (a | b).items()
    )
    return _largest([row for row in rows if _is_large(compared, row)])


def _row(compared: Change, name: dict[str, Any], seconds: Sequence[float | None]) -> Change:
    a, b = (own_s and own_s / work for own_s, work in zip(seconds, work_of(compared), strict=True))
    return {**name, "a_s": a, "b_s": b, "change_s": (b or 0) - (a or 0)}


def _is_large(compared: Change, row: Change) -> bool:
    own_s = max(row["a_s"] or 0, row["b_s"] or 0)
    return bool(
        abs(row["change_s"]) >= max(_SHARE_OF_STEP * judged(compared)["a_s"], _SHARE_OF_ITSELF * own_s)
    )


def _largest(rows: list[Change]) -> list[Change]:
    return sorted(rows, key=lambda row: -abs(row["change_s"]))[:_LISTED]


def changed_modules(compared: Change, sides: Sequence[list[ModuleRow]]) -> list[Change]:
    """Lists modules that do not overlap, with like layers in one row, as the report does."""
    # Modules are timed in a few traced steps, so a change counts only if all steps bear it out.
    phases = [row for name, row in compared["phases"].items() if name in ("forward", "backward")]
    if not all(sides) or (phases and all(row["verdict"] == "same" for row in phases)):
        return []
    roots = [fold([one for one in side if not one["name"]] or _without_parent(side)) for side in sides]
    return _largest([row for pair in _pairs(roots) for row in _innermost(compared, pair, sides)])


def _without_parent(modules: list[ModuleRow]) -> list[ModuleRow]:
    names = {one["name"] for one in modules}
    return [one for one in modules if one["name"].rpartition(".")[0] not in names]


def _pairs(sides: list[list[Folded]]) -> Iterator[list[Folded | None]]:
    """Matches the rows of A and B by name, and by type too where like layers have several."""

    def pattern(row: Folded) -> str | None:
        return without_numbers(row.members[0]) if row.members else None  # a module's own code has none

    repeated = {name for rows in sides for name, count in Counter(map(pattern, rows)).items() if count > 1}
    a, b = ({(pattern(row), pattern(row) in repeated and row.type): row for row in rows} for rows in sides)
    return ([a.get(key), b.get(key)] for key in a | b)


def _innermost(compared: Change, pair: list[Folded | None], sides: Sequence[list[ModuleRow]]) -> list[Change]:
    """Gives the parts of a module if they have most of its change, and else the module itself."""
    last = next(filter(None, reversed(pair)))
    name = "" if last.members == [""] else last.name
    row = _row(compared, {"name": name, "type": last.type}, [one.seconds if one else None for one in pair])
    parts = [parts_of(one, side) if one else [] for one, side in zip(pair, sides, strict=True)]
    inner = [r for part in _pairs(parts) for r in _innermost(compared, part, sides)] if all(parts) else []
    if inner and 2 * sum(abs(one["change_s"]) for one in inner) >= abs(row["change_s"]):
        return inner
    layer = _one_layer(compared, last, sides)
    if layer and abs(layer["change_s"]) >= _MOST * abs(row["change_s"]) and _is_large(compared, layer):
        return [layer]
    return [row] if _is_large(compared, row) else inner


def _one_layer(compared: Change, group: Folded, sides: Sequence[list[ModuleRow]]) -> Change | None:
    """Gives the one of several like layers that changed most."""
    if len(group.members) < 2:
        return None
    seconds = [{one["name"]: one["forward_s"] + one["backward_s"] for one in side} for side in sides]
    rows = (
        _row(compared, {"name": n, "type": group.type}, [s.get(n) for s in seconds]) for n in group.members
    )
    return max(rows, key=lambda row: abs(row["change_s"]))


def changed_peak(before: Analysis, after: Analysis) -> dict[str, Any] | None:
    """Gives the change of the peak and of its parts, if both were measured alike."""
    a, b = before.memory, after.memory
    if not a or not b or (a.device == "cpu") != (b.device == "cpu"):
        return None
    if a.device == "cpu" and bool(a.allocations) != bool(b.allocations):
        return None

    def change(one: int, other: int) -> dict[str, int]:
        return {"a_bytes": one, "b_bytes": other, "change_bytes": other - one}

    parts = {part: change(size, b.parts[part]) for part, size in a.parts.items()}
    return {**change(a.peak_bytes, b.peak_bytes), "parts": parts}
