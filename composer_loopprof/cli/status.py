"""Show where each rank of a job is, and what a job that hangs waits for."""

import sys
import time
from argparse import ArgumentParser, Namespace

from ..store.live import STUCK_AFTER_S
from .common import emit, newest_launch, progress, users_input

WATCH_EVERY_S = 2


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER")
    parser.add_argument("--watch", action="store_true", help="repeat until the job has ended")
    parser.add_argument("--format", choices=("text", "json"), default="text")
    parser.add_argument(
        "--stuck-after", type=float, default=STUCK_AFTER_S, metavar="SECONDS", help="in one span (default: 5)"
    )


def run(arguments: Namespace) -> int:
    from ..analysis.hangs import wait_of
    from ..analysis.status import statuses
    from ..views.json import render_json
    from ..views.status import render_status, status_data
    from .py_spy import with_spied_stacks

    while True:
        with users_input():
            attempts = progress(newest_launch(arguments.folder), "Reading heartbeats")
            ranks = with_spied_stacks(statuses(attempts, arguments.stuck_after))
            wait = wait_of(ranks, arguments.stuck_after)
        if arguments.watch and sys.stdout and sys.stdout.isatty():
            print("\x1b[H\x1b[2J", end="")
        data = status_data(ranks, wait)
        emit(render_json(data) if arguments.format == "json" else render_status(data, wait), None)
        if not arguments.watch or not any(rank.is_live for rank in ranks):
            return 0
        time.sleep(WATCH_EVERY_S)
