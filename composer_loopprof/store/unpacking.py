"""The reverse of the schema's `pack`, for many frames at once: on a single one, numpy is mostly overhead."""

import numpy as np


def unpack(packed: list[bytes], dtype: np.dtype) -> np.ndarray:
    """Joins packed tables of one type into an array."""
    columns = _byte_columns(packed, dtype.itemsize)
    entries = np.zeros(columns.shape[::-1], np.uint8)
    for byte in np.flatnonzero(columns.max(axis=1, initial=0)):  # most whole numbers' high bytes are 0
        entries[:, byte] = columns[byte]
    return entries.reshape(-1).view(dtype)


def _byte_columns(packed: list[bytes], width: int) -> np.ndarray:
    """Does `np.hstack([np.frombuffer(table, np.uint8).reshape(width, -1) for table in packed])`, faster."""
    lengths, rests = np.divmod(np.fromiter(map(len, packed), int), width)
    if rests.any():
        raise ValueError("a table of the record ends within an entry")
    starts, total = lengths.cumsum() - lengths, int(lengths.sum())
    joined = np.empty((width, total), np.uint8)
    for length in set(lengths.tolist()):  # all tables of one length are moved together
        chosen = np.flatnonzero(lengths == length)
        # An item is one table's whole byte column. `slots` views `joined` as having one at every byte.
        item = np.dtype(f"V{length}")
        items = np.frombuffer(b"".join(map(packed.__getitem__, chosen.tolist())), item)
        slots: np.ndarray = np.ndarray((width, total - length + 1), item, joined, strides=(total, 1))
        slots[:, starts[chosen]] = items.reshape(-1, width).T
    return joined
