"""The reverse of the schema's `pack`, for many frames at once: on a single one, numpy is mostly overhead."""

from itertools import islice

import numpy as np

from .columns import numbers_of


def unpack(packed: list[bytes], dtype: np.dtype) -> dict[str, np.ndarray]:
    """Joins packed tables, and gives a column for each of `numbers_of(dtype)`."""
    byte_columns, columns = iter(_byte_columns(packed, dtype.itemsize)), {}
    for name, kind in numbers_of(dtype).items():
        lower = list(islice(byte_columns, kind.itemsize))
        while len(lower) > 1 and not lower[-1].any():  # most whole numbers are small
            lower.pop()
        bits = lower.pop().astype(f"u{kind.itemsize}")
        for byte in reversed(lower):
            bits <<= 8
            bits |= byte
        columns[name] = bits.view(kind.newbyteorder("="))
    return columns


def _byte_columns(packed: list[bytes], width: int) -> np.ndarray:
    """Puts tables of `width` byte columns end to end. All tables of one length are moved together."""
    lengths, rests = np.divmod(list(map(len, packed)), width)
    if rests.any():
        raise ValueError("a table of the record ends within an entry")
    starts, total = lengths.cumsum() - lengths, int(lengths.sum())
    joined = np.empty((width, total), np.uint8)
    for length in set(lengths.tolist()):
        chosen = np.flatnonzero(lengths == length)
        # One item is a table's whole byte column, so numpy copies it in one go.
        item = np.dtype(f"V{length}")
        items = np.frombuffer(b"".join(map(packed.__getitem__, chosen.tolist())), item)
        from_each_byte: np.ndarray = np.ndarray((width, total - length + 1), item, joined, strides=(total, 1))
        from_each_byte[:, starts[chosen]] = items.reshape(-1, width).T
    return joined
