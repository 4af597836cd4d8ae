"""Queries that a rule brings along. Each runs when a trace is digested, and the digest keeps its rows.

docs/how-it-works.md has an example.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from msgspec import Struct, structs

from .tree import Tree


class Row(Struct, kw_only=True):
    """What a query finds. `count` and the fields of type float add up, in rows whose other fields agree."""

    count: int = 1


R = TypeVar("R", bound=Row)


@dataclass(frozen=True)
class Query(Generic[R]):
    name: str
    row: type[R]
    run: Callable[[Tree], Iterable[R]]

    def add_up(self, rows: Iterable[R]) -> list[R]:
        amounts = ["count", *(field.name for field in structs.fields(self.row) if field.type is float)]
        others = [name for name in self.row.__struct_fields__ if name not in amounts]
        totals: dict[tuple[Any, ...], R] = {}
        for row in rows:
            key = tuple(getattr(row, name) for name in others)
            total = totals.get(key)
            sums = {name: getattr(total, name) + getattr(row, name) for name in amounts} if total else {}
            totals[key] = structs.replace(row, **sums)
        return list(totals.values())


QUERIES: dict[str, Query[Any]] = {}


def query(row: type[R], version: int = 1) -> Callable[[Callable[[Tree], Iterable[R]]], Query[R]]:
    """Registers a query. Raise `version` when its rows change their meaning, so that it is run again."""

    def register(run: Callable[[Tree], Iterable[R]]) -> Query[R]:
        name = f"{run.__name__}/{version}/{','.join(row.__struct_fields__)}"
        QUERIES[name] = Query(name, row, run)
        return QUERIES[name]

    return register
