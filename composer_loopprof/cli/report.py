"""Show where a run's time went."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from ..views.json import render_json
from .common import byte_size, emit, progress, tell, users_input

if TYPE_CHECKING:
    from ..summary import Summary


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        metavar="FOLDER",
        help="a run folder (a path or an fsspec URL), a trace file, a folder of them, a memory snapshot, "
        "or a folder of flight recorder dumps",
    )
    parser.add_argument("--format", choices=("text", "json", "csv", "html"), default="text")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="write here, not to standard output"
    )
    parser.add_argument(
        "--run", type=int, metavar="N", help="which of the folder's runs, from 1 (default: the newest)"
    )
    parser.add_argument(
        "--rank", type=int, metavar="N", help="whose timings to show (default: the lowest rank's)"
    )
    parser.add_argument(
        "--gpu-memory",
        type=byte_size,
        metavar="SIZE",
        help="judge what fits against this limit, such as 16GiB, in place of the card's",
    )


def run(arguments: Namespace) -> int:
    from ..summary import Summary, analyse

    with users_input():
        analysis = analyse(
            arguments.folder,
            arguments.run,
            arguments.rank,
            lambda ranks: progress(ranks, "Reading ranks"),
            arguments.gpu_memory,
        )
    summary = Summary(analysis)
    report = summary.to_dict()
    for line in report.get("damage", ()):
        tell(line)
    if arguments.gpu_memory and not report.get("memory"):
        tell("--gpu-memory has no effect: no peak of memory was recorded")
    emit(_render(summary, arguments.format), arguments.output)
    has_read_some = report["streams"] or "trace" in report or analysis.dumps
    return 2 if report.get("damage") and not has_read_some else 0


def _render(summary: "Summary", format: str) -> str:
    if format == "html":
        return summary.to_html()
    if format == "json":
        return render_json(summary.to_dict())
    return summary.to_csv().removesuffix("\n") if format == "csv" else str(summary)
