"""The few modules that matter, as text."""

from ..analysis.modules import Folded, costliest
from ..analysis.report import ModuleRow
from ..text import duration, flops
from .tables import paragraph, percent, row_name, table


def modules_line(modules: list[ModuleRow]) -> list[str]:
    listed = "; ".join(f"{_label(row)} {share:.0%}" for row, share in costliest(modules, 3))
    return paragraph(f"Costliest modules: {listed}.", "  ", "    ") if listed else []


def _label(row: Folded) -> str:
    """Adds the type where the name does not tell it: `main.*` may be a Sequential's convolutions or norms."""
    if row.name.isdigit():
        return f"layer {row.name} ({row.type})"
    name = f"{len(row.members)} layers" if row.name == "*" else row_name(row.name)
    return f"{name} ({row.type})" if row.name.endswith("*") else name


def modules_table(modules: list[ModuleRow], most: int = 8) -> list[str]:
    cells = [
        [
            row_name(row.name),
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
