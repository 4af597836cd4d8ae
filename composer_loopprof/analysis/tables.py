"""A table that a section of the report hands to the views. The text, the CSV and the page all show it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

# How the views write a value. On the page, a `step` opens that step's timeline.
Unit = Literal["text", "seconds", "share", "count", "step", "flops_per_s"]


@dataclass(frozen=True)
class Column:
    title: str  # in lower case
    key: str  # of the value in each row
    unit: Unit = "text"


@dataclass(frozen=True)
class Table:
    """Rows of plain data, and how to show them. The first column is text, and names the row."""

    title: str
    stream: str | None  # None if it is about the whole job, or about plain traces
    columns: Sequence[Column]
    rows: Sequence[Mapping[str, Any]]
    rank_by: str  # a column's key: the text lists its largest rows, and the page sorts by it
    # Each row gives one line of the CSV for each kind here, which maps the CSV's columns to the row's keys.
    csv: Mapping[str, Mapping[str, str]]
    note: str = ""  # whole sentences
    is_detail: bool = False  # the text leaves it out
