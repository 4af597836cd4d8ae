"""Plain-text tables that fit a terminal, whatever names they hold."""

import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rich.cells import cell_len, set_cell_size

from ..analysis.tables import Table, Unit
from ..text import duration, flops, printable

WIDTH = 100
_LISTED = 5


def seconds(value: float | None) -> str:
    return "-" if value is None else duration(value)


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def bar(share: float, width: int = 20) -> str:
    return "#" * round(share * width)


def row_name(name: object) -> str:
    """Gives `(layers)` for `*`: the layers of a Sequential have nothing but numbers."""
    return re.sub(r"^\*(?=$|,)", "(layers)", str(name))


def paragraph(text: str, first: str = "", rest: str = "") -> list[str]:
    # Wide characters take two cells.
    width = WIDTH if cell_len(text) <= len(text) else WIDTH // 2
    return textwrap.wrap(
        printable(text), width, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )


def notices(texts: Iterable[str]) -> list[str]:
    return [line for text in texts for line in paragraph(text, "! ", "  ")]


def join_sections(sections: Iterable[list[str]]) -> str:
    return "\n\n".join("\n".join(section) for section in sections if section)


def table(header: Sequence[str], rows: Sequence[Sequence[object]], left: Sequence[int] = (0,)) -> list[str]:
    """Columns listed in `left` hold text: they are aligned left, and shortened if the table is too wide."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for _ in range(sum(widths) + 2 * len(widths) - WIDTH):
        widths[max(left, key=widths.__getitem__)] -= 1
    return [
        "".join(
            f"  {_fit(cell, widths[at]) if at in left else cell.rjust(widths[at])}"
            for at, cell in enumerate(row)
        ).rstrip()
        for row in cells
    ]


_FORMATS: dict[Unit, Callable[[Any], str]] = {
    "text": row_name,
    "seconds": duration,
    "share": percent,
    "count": "{:,}".format,
    "step": str,
    "flops_per_s": lambda rate: f"{flops(rate)}/s",
}


def section_table(source: Table) -> list[str]:
    """Lists the largest rows of a section's table, in the table's order, with its note below."""
    if source.is_detail:
        return []
    rows, columns = source.rows, source.columns
    largest = sorted(range(len(rows)), key=lambda at: -(rows[at][source.rank_by] or 0))[:_LISTED]
    cells = [
        ["-" if rows[at][one.key] is None else _FORMATS[one.unit](rows[at][one.key]) for one in columns]
        for at in sorted(largest)
    ]
    left = [at for at, column in enumerate(columns) if column.unit == "text"]
    lines = table([column.title for column in columns], cells, left) if cells else []
    if len(rows) > _LISTED:
        lines.append(f"  and {len(rows) - _LISTED:,} more")
    return [*lines, *paragraph(source.note, "  ", "  ")]


def _fit(text: str, width: int) -> str:
    """Cuts out the middle: names often differ only at their end."""
    if cell_len(text) > width:
        tail = text[-(width // 3) :] if width > 9 else ""
        text = set_cell_size(text, max(0, width - 2 - cell_len(tail))) + ".." + tail
    return set_cell_size(text, width)
