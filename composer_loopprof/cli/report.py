"""Show where a run's time went."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from .common import emit, tell, users_input


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="FOLDER", help="a run folder (a path or an fsspec URL), or one trace file"
    )
    parser.add_argument("--format", choices=("text", "json", "csv"), default="text")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="write here, not to standard output"
    )
    parser.add_argument(
        "--run", type=int, metavar="N", help="which of the folder's runs, from 1 (default: the newest)"
    )
    parser.add_argument(
        "--rank", type=int, metavar="N", help="whose timings to show (default: the lowest rank's)"
    )


def run(arguments: Namespace) -> int:
    from ..summary import load
    from ..views.csv import render_csv
    from ..views.json import render_json
    from ..views.text import render_text

    with users_input():
        report = load(arguments.folder, run=arguments.run, rank=arguments.rank).to_dict()
    for line in report.get("damage", ()):
        tell(line)
    render = {"text": render_text, "json": render_json, "csv": render_csv}[arguments.format]
    emit(render(report), arguments.output)
    return 2 if report.get("damage") and not report["streams"] else 0
