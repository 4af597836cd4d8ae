"""Tables that may be too long for memory. They are kept by column, and read one column at a time."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .spool import Fill, Spool

# A column is kept in pieces of at most so many values.
_PIECE_LENGTH = 2**16
_COUNTING = np.arange(_PIECE_LENGTH, dtype=np.int32)
# For so few rows, only the pieces that hold them are read.
_FEW_ROWS = 1000


def _repeat(value: np.number, out: np.ndarray, start: int) -> None:
    out[:] = value


def _count(first: np.integer, out: np.ndarray, start: int) -> None:
    np.add(_COUNTING[start : start + len(out)], first, out=out, dtype=out.dtype)


def _formula(values: np.ndarray) -> Fill | None:
    """Values that stay the same or count up, as most columns do, need no room."""
    rise = values.item(-1) - values.item(0)
    if rise == 0 and (values == values[0]).all():
        return partial(_repeat, values[0])
    if rise == len(values) - 1 and values.dtype.kind == "i" and (values[1:] > values[:-1]).all():
        return partial(_count, values[0])
    return None


class _Piece(NamedTuple):
    length: int
    first: Any
    last: Any
    fill: Fill


class Column:
    """Index it like an array: `column[:]` reads all of it. The result is always a copy."""

    def __init__(self, dtype: np.dtype, spool: Spool) -> None:
        self.dtype, self._spool = dtype, spool
        self._pieces: list[_Piece] = []
        self._starts = [0]  # of each piece, and of the next

    def __len__(self) -> int:
        return self._starts[-1]

    def append(self, values: np.ndarray) -> None:
        for start in range(0, len(values), _PIECE_LENGTH):
            part = values[start : start + _PIECE_LENGTH].astype(self.dtype, copy=False)
            fill = _formula(part) or self._spool.keep(part)
            self._add(_Piece(len(part), part.item(0), part.item(-1), fill))

    def extend(self, other: "Column", change: Callable[[np.ndarray], np.ndarray] | None = None) -> None:
        """Appends another column. Values that do not change are shared with it."""
        if change:
            for _, values in other.pieces():
                self.append(change(values))
        else:
            for piece in other._pieces:
                self._add(piece)

    def _add(self, piece: _Piece) -> None:
        self._pieces.append(piece)
        self._starts.append(len(self) + piece.length)

    def pieces(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yields all values, some thousands at a time, each time with their rows."""
        for start, stop in pairwise(self._starts):
            yield slice(start, stop), self._read(start, stop)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice) and rows.step is None:
            start, stop, _ = rows.indices(len(self))
            return self._read(start, max(start, stop))
        if len(self._pieces) > 1 and _are_few(rows):
            return self._take(np.asarray(rows))
        return self._read(0, len(self))[rows]

    def _read(self, start: int, stop: int) -> np.ndarray:
        values = np.empty(stop - start, self.dtype)
        for index in range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop)):
            first, end = max(start, self._starts[index]), self._starts[index + 1]
            self._pieces[index].fill(values[first - start : end - start], first - self._starts[index])
        return values

    def _take(self, rows: np.ndarray) -> Any:
        if rows.size and not -len(self) <= rows.min() <= rows.max() < len(self):
            raise IndexError(f"the column has only {len(self)} rows")
        rows = rows % len(self)
        values, pieces = np.empty(rows.shape, self.dtype), np.searchsorted(self._starts, rows, "right")
        for piece in np.unique(pieces):
            inside = rows[pieces == piece]
            first = int(inside.min())
            values[pieces == piece] = self._read(first, int(inside.max()) + 1)[inside - first]
        return values[()]  # a number for a single row

    def find(self, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gives the rows that hold one of a few whole numbers, and which. Both must be in order."""
        rows, found, numbers = [np.zeros(0, int)], [np.zeros(0, self.dtype)], wanted.tolist()
        for start, piece in zip(self._starts, self._pieces, strict=False):
            if inside := numbers[bisect_left(numbers, piece.first) : bisect_right(numbers, piece.last)]:
                values = self._read(start, start + piece.length)
                bounds = np.array(inside, self.dtype)
                places = _ranges(values.searchsorted(bounds), values.searchsorted(bounds, "right"))
                rows.append(start + places)
                found.append(values[places])
        return np.concatenate(rows), np.concatenate(found)


def _are_few(rows: Any) -> bool:
    return not isinstance(rows, slice) and np.size(rows) <= _FEW_ROWS and np.asarray(rows).dtype != bool


def _ranges(firsts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Joins `range(first, end)` of each pair."""
    lengths = ends - firsts
    return np.arange(lengths.sum()) + np.repeat(ends - lengths.cumsum(), lengths)


class Matrix:
    """Columns side by side. Index it like an array: by rows, or by rows and one column."""

    def __init__(self, columns: list[Column]) -> None:
        self.columns = columns

    def __getitem__(self, key: Any) -> np.ndarray:
        if isinstance(key, tuple):
            rows, column = key
            return self.columns[column][rows]
        return np.stack([column[key] for column in self.columns], axis=-1)

    def row_sums(self) -> np.ndarray:
        sums = np.zeros(len(self.columns[0]))
        for column in self.columns:
            for rows, values in column.pieces():
                sums[rows] += values
        return sums


@cache
def numbers_of(dtype: np.dtype) -> dict[str, np.dtype]:
    """Names each number of a record type, in order. A field of several gives "phases[0]" and so on."""
    numbers: dict[str, np.dtype] = {}
    for name in dtype.names or ():
        kind = dtype[name]
        numbers |= {f"{name}[{i}]": kind.base for i in range(*kind.shape)} if kind.shape else {name: kind}
    return numbers


class Table:
    """A column for each number of a record type. `table[name]` reads one."""

    def __init__(self, dtype: np.dtype, spool: Spool) -> None:
        self.dtype = dtype
        self.columns = {name: Column(kind, spool) for name, kind in numbers_of(dtype).items()}

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name][:]

    def matrix(self, name: str) -> Matrix:
        """Gives a field that holds several numbers."""
        return Matrix([self.columns[f"{name}[{index}]"] for index in range(self.dtype[name].shape[0])])

    def append(self, columns: dict[str, np.ndarray]) -> None:
        for name, column in self.columns.items():
            column.append(columns[name])

    def pieces(self) -> Iterator[dict[str, np.ndarray]]:
        """Yields all entries, some thousands at a time."""
        for parts in zip(*(column.pieces() for column in self.columns.values()), strict=True):
            yield {name: values for name, (_, values) in zip(self.columns, parts, strict=True)}

    def where(self, is_chosen: np.ndarray) -> "Table":
        """Gives the entries that a mask chooses, as a table."""
        if is_chosen.all():
            return self
        chosen = Table(self.dtype, Spool())
        for name, column in self.columns.items():
            for rows, values in column.pieces():
                chosen.columns[name].append(values[is_chosen[rows]])
        return chosen

    def as_array(self) -> np.ndarray:
        """Reads the whole table as records."""
        records = np.empty(len(self), self.dtype)
        for name in self.dtype.names or ():
            records[name] = self.matrix(name)[:] if self.dtype[name].shape else self[name]
        return records
