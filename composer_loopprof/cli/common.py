"""What the commands share."""

import re
import sys
from argparse import Action, ArgumentParser
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ..words import printable

if TYPE_CHECKING:
    from ..store.runs import AttemptFile

T = TypeVar("T")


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


def newest_launch(location: str) -> "list[AttemptFile]":
    """The ranks of the job that wrote to a folder last."""
    from ..store.folder import RunFolder
    from ..store.names import is_url

    if is_url(location):
        raise BadInput(f"{location} is a URL; a running job is reached only through a folder that it shares")
    folder = RunFolder(location)
    for line in folder.damage:
        tell(line)
    return folder.run().launches[-1]


def progress(items: Sequence[T], title: str) -> Iterable[T]:
    """With a bar, if stderr is a terminal."""
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    return track(items, title, console=console, transient=True, disable=not console.is_terminal)


def tell(message: str) -> None:
    print(f"loopprof: {printable(message)}", file=sys.stderr)


def emit(text: str, output: Path | None) -> None:
    if output is None:
        print(text, flush=True)
    else:
        with users_input():
            output.write_text(text + "\n", encoding="utf-8")
