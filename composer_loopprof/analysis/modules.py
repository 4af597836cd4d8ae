"""A model's modules, with like layers folded into one row."""

import math
from dataclasses import dataclass, field

from ..text import without_numbers
from .report import ModuleRow

# A row that takes more of the model's time is replaced by its parts, if there is room.
_SPLIT_ABOVE = 0.25
_LEAST_SHARE = 0.02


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
    rows = fold([module for module in modules if not module["name"]])
    whole_s = sum(row.seconds for row in rows)
    leaves: list[Folded] = []
    while rows and whole_s:
        row = max(rows, key=lambda one: one.seconds)
        rows.remove(row)
        parts = parts_of(row, modules) if row.seconds > _SPLIT_ABOVE * whole_s else []
        rows += parts
        leaves += [] if parts else [row]
    leaves.sort(key=lambda row: -row.seconds)
    return [(row, row.seconds / whole_s) for row in leaves[:most] if row.seconds >= _LEAST_SHARE * whole_s]


def parts_of(row: Folded, modules: list[ModuleRow]) -> list[Folded]:
    """Gives a row's children and the work outside them, or nothing if it has no children."""
    members = set(row.members)
    parts = fold([one for one in modules if one["name"] and one["name"].rpartition(".")[0] in members])
    if not parts:
        return []
    _take_out_of_wrapper(row, parts)
    own = Folded(
        f"{row.name}, own code",
        row.type,
        forward_s=_rest(row.forward_s, [part.forward_s for part in parts]),
        backward_s=_rest(row.backward_s, [part.backward_s for part in parts]),
        flops=_rest(row.flops, [part.flops for part in parts]),
    )
    return [*parts, own]


def without_overlap(modules: list[ModuleRow]) -> list[ModuleRow]:
    """Gives all rows, with a module that calls the model cut down as in `costliest`."""
    rows = {
        one["name"]: Folded(
            one["name"], one["type"], one["forward_s"], one["backward_s"], one["flops"] or 0.0
        )
        for one in modules
    }
    if "" in rows:
        _take_out_of_wrapper(rows[""], [row for name, row in rows.items() if name and "." not in name])
    return [
        ModuleRow(
            name=row.name,
            type=row.type,
            forward_s=row.forward_s,
            backward_s=row.backward_s,
            flops=row.flops or None,
        )
        for row in rows.values()
    ]


def _take_out_of_wrapper(whole: Folded, parts: list[Folded]) -> None:
    """Leaves a module that calls the model, as some losses do, only the work that no other part has.

    A module outside the model has its class's name, and its figures include those of whatever it calls.
    """
    if outside := [part for part in parts if part.name.partition("#")[0] == part.type]:
        wrapper = max(outside, key=lambda part: part.seconds)
        others = [part for part in parts if part is not wrapper]
        wrapper.forward_s = min(wrapper.forward_s, _rest(whole.forward_s, [one.forward_s for one in others]))
        wrapper.backward_s = min(
            wrapper.backward_s, _rest(whole.backward_s, [one.backward_s for one in others])
        )
        wrapper.flops = min(wrapper.flops, _rest(whole.flops, [one.flops for one in others]))


def _rest(whole: float, parts: list[float]) -> float:
    """Gives what the parts leave of the whole. An error of rounding counts as nothing."""
    return 0.0 if math.isclose(whole, sum(parts)) else max(0.0, whole - sum(parts))


def fold(modules: list[ModuleRow]) -> list[Folded]:
    """Gives one row for each group of like layers."""
    rows: dict[tuple[str, str], Folded] = {}
    for module in modules:
        pattern = without_numbers(module["name"])
        row = rows.setdefault((pattern, module["type"]), Folded("", module["type"], 0.0, 0.0, 0.0))
        row.members.append(module["name"])
        pairs = zip(module["name"].split("."), (row.name or module["name"]).split("."), strict=True)
        row.name = ".".join(part if part == other else "*" for part, other in pairs) or "(model)"
        row.forward_s += module["forward_s"]
        row.backward_s += module["backward_s"]
        row.flops += module["flops"] or 0.0
    return list(rows.values())
