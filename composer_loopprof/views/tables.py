"""Plain-text tables that fit a terminal, whatever names they hold."""

import textwrap
from collections.abc import Iterable, Sequence

from rich.cells import cell_len, set_cell_size

from ..text import duration, printable

WIDTH = 100


def seconds(value: float | None) -> str:
    return "-" if value is None else duration(value)


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def bar(share: float, width: int = 20) -> str:
    return "#" * round(share * width)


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


def _fit(text: str, width: int) -> str:
    """Cuts out the middle: names often differ only at their end."""
    if cell_len(text) > width:
        tail = text[-(width // 3) :] if width > 9 else ""
        text = set_cell_size(text, max(0, width - 2 - cell_len(tail))) + ".." + tail
    return set_cell_size(text, width)
