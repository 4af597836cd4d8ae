"""Show how a run differs from an earlier one, and why."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from pathlib import Path

from ..views.json import render_json
from .common import emit, tell, users_input


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "a", metavar="A", help="the baseline: a run folder or plain traces; alone, its two newest runs"
    )
    parser.add_argument("b", metavar="B", nargs="?", help="the run folder or the traces to judge")
    parser.add_argument("--run-a", type=int, metavar="N", help="which of the folder's runs is A, from 1")
    parser.add_argument("--run-b", type=int, metavar="N", help="which is B (default: the newest)")
    parser.add_argument(
        "--fail-above",
        type=_percent,
        metavar="PERCENT",
        help="exit with 1 if B is slower by more than this, has new stalls that cost more, or did not finish",
    )
    parser.add_argument("--format", choices=("text", "json", "html"), default="text")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="write here, not to standard output"
    )


def _percent(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (percent := float(text.removesuffix("%"))) < math.inf:
            return percent
    raise ArgumentTypeError(f"expected a percentage of 0 or more, not {text!r}")


def run(arguments: Namespace) -> int:
    from ..comparison import compare_runs

    with users_input():
        comparison = compare_runs(
            arguments.a, arguments.b, arguments.fail_above, arguments.run_a, arguments.run_b
        )
    for line in dict.fromkeys(comparison._damage):
        tell(line)
    if arguments.format == "json":
        emit(render_json(comparison.to_dict()), arguments.output)
    else:
        emit(comparison.to_html() if arguments.format == "html" else str(comparison), arguments.output)
    return 1 if comparison.to_dict()["failed"] else 0
