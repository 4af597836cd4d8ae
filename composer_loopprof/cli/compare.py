"""Show how a run's step time differs from an earlier run's, and why."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from pathlib import Path

from ..views.json import render_json
from .common import emit, tell, users_input


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the baseline's run folder")
    parser.add_argument("b", metavar="B", help="the run folder to judge")
    parser.add_argument(
        "--fail-above", type=_percent, metavar="PERCENT", help="exit with 1 if B is slower by more than this"
    )
    parser.add_argument("--format", choices=("text", "json"), default="text")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="write here, not to standard output"
    )


def _percent(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (percent := float(text.removesuffix("%"))) < math.inf:
            return percent
    raise ArgumentTypeError(f"expected a percentage of 0 or more, not {text!r}")


def run(arguments: Namespace) -> int:
    from ..analysis.compare import compare
    from ..analysis.streams import streams_of
    from ..store.folder import RunFolder
    from ..views.comparison import render_comparison

    with users_input():
        folders = [RunFolder(arguments.a), RunFolder(arguments.b)]
        # The lowest rank of the newest run: under a collective, all ranks' steps take equally long.
        sides = [streams_of(f.record(next(iter(f.run().by_rank().values())))) for f in folders]
        for line in (line for folder in folders for line in folder.damage):
            tell(line)
        comparison = {"a": arguments.a, "b": arguments.b, **compare(sides[0], sides[1], arguments.fail_above)}
    emit((render_json if arguments.format == "json" else render_comparison)(comparison), arguments.output)
    return 1 if comparison["failed"] else 0
