"""What the commands share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..words import printable


class BadInput(Exception):
    """Ends the program with one line and status 2."""


@contextmanager
def users_input() -> Iterator[None]:
    """Marks the steps whose errors are about what the user gave. Any other keeps its traceback."""
    try:
        yield
    except BrokenPipeError:
        raise
    except (ValueError, OSError) as error:
        raise BadInput(error) from None


def tell(message: str) -> None:
    print(f"loopprof: {printable(message)}", file=sys.stderr)


def emit(text: str, output: Path | None) -> None:
    if output is None:
        print(text, flush=True)
    else:
        with users_input():
            output.write_text(text + "\n", encoding="utf-8")
