"""What the commands share."""

import os
import re
import sys
from argparse import Action, ArgumentParser, ArgumentTypeError
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

from ..masking import masked_name
from ..text import printable

if TYPE_CHECKING:
    from ..store.runs import AttemptFile

T = TypeVar("T")
_SIZE = re.compile(r"(\d{1,18}(?:\.\d{0,18})?|\.\d{1,18}) *(?:([kmgt])(i?)(b?)|b?)")


class BadInput(Exception):
    """Ends the program with one line and status 2."""


@contextmanager
def users_input() -> Iterator[None]:
    """Turns the errors of steps that read or write the user's files into BadInput."""
    try:
        yield
    except BrokenPipeError:
        raise
    except (ValueError, OSError) as error:
        raise BadInput(error) from None


class Numbers(list[range]):
    """Ranks or steps as typed. Ranges stay ranges, however long they are."""

    def __contains__(self, number: object) -> bool:
        return any(number in part for part in self)


def add_numbers_option(parser: ArgumentParser, name: str, purpose: str) -> None:
    class Collect(Action):
        def __call__(self, parser: ArgumentParser, namespace: Any, values: Any, option: Any = None) -> None:
            numbers = getattr(namespace, self.dest) or Numbers()
            for part in ",".join(values).replace(",", " ").split() or [""]:
                if not (ends := re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", part)):
                    parser.error(f"{name} takes numbers and ranges such as 0-3,7, not {part!r}")
                numbers.append(range(int(ends[1]), int(ends[2] or ends[1]) + 1))
            setattr(namespace, self.dest, numbers)

    parser.add_argument(name, nargs="+", action=Collect, metavar="N", help=f"such as 0-3,7; {purpose}")


def byte_size(text: str) -> int:
    """Reads a size. GB is 10^9 bytes; GiB, Gi and G are 2^30, as in Docker. A bare number is bytes."""
    typed = _SIZE.fullmatch(text.strip().lower())
    if typed:
        base = 1000 if typed[4] and not typed[3] else 1024
        amount = round(float(typed[1]) * base ** " kmgt".index(typed[2] or " "))
    if not typed or not 10**6 <= amount <= 2**50:
        raise ArgumentTypeError(f"give a size from 1MB to 1024TiB with its unit, such as 16GiB, not {text!r}")
    return int(amount)


def newest_launch(location: str) -> "list[AttemptFile]":
    """The ranks of the job that wrote to a folder last."""
    from ..store.dumps import dumps_in
    from ..store.folder import RunFolder
    from ..store.names import is_url

    if is_url(location):
        raise BadInput(f"{location} is a URL; a running job is reached only through a folder that it shares")
    if dumps_in(Path(location).expanduser()):
        raise BadInput(f"{location} holds flight recorder dumps, and no run; give it to `loopprof report`")
    folder = RunFolder(location)
    for line in folder.damage:
        tell(line)
    return folder.run().launches[-1]


def progress(items: Sequence[T], title: str) -> Iterable[T]:
    """Yields the items, and shows a progress bar if stderr is a terminal."""
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    return track(items, title, console=console, transient=True, disable=not console.is_terminal)


def tell(message: str) -> None:
    """Writes one line to stderr, if stderr can take it."""
    if sys.stderr:
        with suppress(OSError), _flushed(sys.stderr):
            print(f"loopprof: {printable(masked_name(message))}", file=sys.stderr)


def emit(text: str, output: Path | None) -> None:
    """Writes a command's result to the file, or else to stdout."""
    if output is None:
        with standard_output() as stdout:
            print(text, file=stdout)
    else:
        with users_input():
            output.write_text(text + "\n", encoding="utf-8")


@contextmanager
def standard_output() -> Iterator[TextIO]:
    """Yields stdout. Raises BadInput if it is closed, is full, or cannot encode what it is given."""
    if sys.stdout is None:
        raise BadInput("standard output is closed")
    try:
        with _flushed(sys.stdout):
            yield sys.stdout
    except BrokenPipeError:
        raise
    except OSError as error:
        raise BadInput(f"standard output cannot be written: {error.strerror}") from None
    except UnicodeEncodeError:
        raise BadInput(f"standard output is {sys.stdout.encoding}; set PYTHONIOENCODING=utf-8") from None


@contextmanager
def _flushed(stream: TextIO) -> Iterator[None]:
    try:
        yield
        stream.flush()
    except OSError:
        # Python would flush the rest at exit, fail again, and change the exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise
