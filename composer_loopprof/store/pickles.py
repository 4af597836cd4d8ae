"""Reading the pickles in which torch dumps plain data, without running anything that they name."""

import io
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from ..text import printable

MAX_PICKLE_BYTES = 500 * 10**6
_FIRST_BYTES = {pickle.PROTO + bytes([version]) for version in range(2, pickle.HIGHEST_PROTOCOL + 1)}


class _PlainUnpickler(pickle._Unpickler):
    """It is Python's own, since the compiled one takes gigabytes of memory for one damaged index."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(
            f"it names {printable(f'{module}.{name}'[:100])}, and only plain data is loaded"
        )


def is_pickle(path: Path) -> bool:
    """Tells by its first bytes, or else by its name, whether a file is meant to be a pickle."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(2) in _FIRST_BYTES or path.suffix in (".pickle", ".pkl")
    return False


def read_pickle(path: Path) -> Any:
    """Returns a pickle's lists, dicts, strings and numbers. Raises ValueError if it holds anything else."""
    if path.stat().st_size > MAX_PICKLE_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_PICKLE_BYTES // 10**6:,} MB for a pickle")
    content = io.BytesIO(path.read_bytes())
    try:
        return _PlainUnpickler(content).load()
    except pickle.UnpicklingError as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
    except Exception:  # pickle raises whatever the damage leads to
        raise ValueError(f"{path} cannot be read: it is cut short or damaged") from None
