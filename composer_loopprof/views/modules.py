"""The few modules that matter, with like layers folded into one row."""

import math
import re
from dataclasses import dataclass, field

from ..analysis.report import ModuleRow
from ..text import duration, flops
from .tables import paragraph, percent, table

# A row that takes more of the model's time is replaced by its parts, if there is room.
_SPLIT_ABOVE = 0.25
_LEAST_SHARE = 0.02
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclass
class Folded:
    """Modules of one type, whose names differ only in their numbers."""

    name: str
    type: str
    forward_s: float
    backward_s: float
    flops: float
    members: list[str] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return self.forward_s + self.backward_s


def costliest(modules: list[ModuleRow], most: int) -> list[tuple[Folded, float]]:
    """Gives up to `most` rows that do not overlap, largest first, each with its share of the model's time."""
    rows = _fold([module for module in modules if not module["name"]])
    whole_s = sum(row.seconds for row in rows)
    leaves: list[Folded] = []
    while rows and whole_s:
        row = max(rows, key=lambda one: one.seconds)
        rows.remove(row)
        parts = _parts(row, modules) if row.seconds > _SPLIT_ABOVE * whole_s else []
        rows += parts
        leaves += [] if parts else [row]
    leaves.sort(key=lambda row: -row.seconds)
    return [(row, row.seconds / whole_s) for row in leaves[:most] if row.seconds >= _LEAST_SHARE * whole_s]


def _parts(row: Folded, modules: list[ModuleRow]) -> list[Folded]:
    """Gives a row's children and the work outside them, or nothing if it has no children."""
    members = set(row.members)
    parts = _fold([one for one in modules if one["name"] and one["name"].rpartition(".")[0] in members])
    if not parts:
        return []
    own = Folded(
        f"{row.name}, own code",
        row.type,
        forward_s=_rest(row.forward_s, [part.forward_s for part in parts]),
        backward_s=_rest(row.backward_s, [part.backward_s for part in parts]),
        flops=_rest(row.flops, [part.flops for part in parts]),
    )
    return [*parts, own]


def _rest(whole: float, parts: list[float]) -> float:
    """Gives what the parts leave of the whole. An error of rounding counts as nothing."""
    return 0.0 if math.isclose(whole, sum(parts)) else max(0.0, whole - sum(parts))


def _fold(modules: list[ModuleRow]) -> list[Folded]:
    rows: dict[tuple[str, str], Folded] = {}
    for module in modules:
        pattern = _NUMBER.sub("*", module["name"])
        row = rows.setdefault((pattern, module["type"]), Folded("", module["type"], 0.0, 0.0, 0.0))
        row.members.append(module["name"])
        pairs = zip(module["name"].split("."), (row.name or module["name"]).split("."), strict=True)
        row.name = ".".join(part if part == other else "*" for part, other in pairs) or "(model)"
        row.forward_s += module["forward_s"]
        row.backward_s += module["backward_s"]
        row.flops += module["flops"] or 0.0
    return list(rows.values())


def modules_line(modules: list[ModuleRow]) -> list[str]:
    listed = "; ".join(f"{_label(row)} {share:.0%}" for row, share in costliest(modules, 3))
    return paragraph(f"Costliest modules: {listed}.", "  ", "    ") if listed else []


def _label(row: Folded) -> str:
    """Adds the type where the name does not tell it: `main.*` may be a Sequential's convolutions or norms."""
    if row.name.isdigit():
        return f"layer {row.name} ({row.type})"
    name = f"{len(row.members)} layers" if row.name == "*" else row.name
    return f"{name} ({row.type})" if row.name.endswith("*") else name


def modules_table(modules: list[ModuleRow], most: int = 8) -> list[str]:
    cells = [
        [
            row.name,
            row.type + (f" x{len(row.members)}" if len(row.members) > 1 else ""),
            duration(row.forward_s),
            duration(row.backward_s) if row.backward_s else "-",
            percent(share),
            flops(row.flops) if row.flops >= 1 else "-",
        ]
        for row, share in costliest(modules, most)
    ]
    header = ["module (per traced step)", "type", "forward", "backward", "share", "work"]
    return table(header, cells, left=(0, 1)) if cells else []
