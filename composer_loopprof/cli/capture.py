"""Make a running job trace its next steps, and print the traces' paths."""

import math
import secrets
import time
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from ..text import counted, printable, ranges
from .common import BadInput, add_numbers_option, emit, newest_launch, tell, users_input

if TYPE_CHECKING:
    from ..analysis.status import RankStatus
    from ..store.live import CaptureRequest

ANSWER_WITHIN_S = 15
# Every rank has looked for requests by then.
_LINE_UP_S = 1.3


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER")
    parser.add_argument("--steps", type=int, default=4, metavar="N", help="default: 4")
    add_numbers_option(parser, "--ranks", "default: those that the job traces")
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="default: 600")


def run(arguments: Namespace) -> int:
    from filelock import FileLock, Timeout

    from ..store import live
    from ..store.reader import read_notes

    if not 1 <= arguments.steps <= live.MAX_CAPTURE_STEPS:
        raise BadInput(f"--steps must be from 1 to {live.MAX_CAPTURE_STEPS:,}")
    with users_input():
        asked = _live_ranks(arguments)
        request = live.CaptureRequest(
            id=secrets.token_hex(4),
            launch=asked[0].attempt.header.launch,
            ranks=[rank.attempt.header.rank for rank in asked],
            steps=arguments.steps,
            start=_common_start(asked),
        )
        folder = asked[0].attempt.path.parents[1]
        path = live.request_path(folder)
        try:
            with FileLock(path.with_suffix(".lock"), timeout=0):
                try:
                    live.rewrite(path, request)
                    tell(f"waiting for {counted(request.steps, 'step')} of rank {ranges(request.ranks)}")
                    _wait(asked, request, arguments.timeout)
                finally:
                    path.write_bytes(b"")
        except Timeout:
            raise BadInput(f"another capture is waiting on {arguments.folder}") from None
        notes = [n for n in read_notes([rank.attempt for rank in asked], tell) if n.reason == request.reason]
    for note in notes:
        emit(printable(folder / note.path), None)
    if not notes:
        raise BadInput(f"no live job in {arguments.folder} answered with a trace; try `loopprof status`")
    if missing := set(request.ranks) - {note.rank for note in notes}:
        tell(f"no trace came from rank {ranges(missing)}; try `loopprof status`")
    return 1 if missing else 0


def _live_ranks(arguments: Namespace) -> "list[RankStatus]":
    from ..analysis.status import statuses

    alive = [rank for rank in statuses(newest_launch(arguments.folder)) if rank.is_live]
    if not alive:
        raise BadInput(f"no live job writes to {arguments.folder}")
    wanted = arguments.ranks
    asked = [rank for rank in alive if (rank.attempt.header.rank in wanted if wanted else rank.beat.traces)]
    if not asked:
        raise BadInput(f"choose --ranks from the live ones: {ranges(r.attempt.header.rank for r in alive)}")
    return asked


def _common_start(asked: "list[RankStatus]") -> tuple[str, int] | None:
    if len(asked) == 1:
        return None
    latest = min(asked, key=lambda rank: rank.age_s)
    ahead = math.ceil(latest.beat.steps_per_s * (latest.age_s + _LINE_UP_S))
    return latest.beat.stream, latest.beat.step + ahead


def _wait(ranks: "list[RankStatus]", request: "CaptureRequest", timeout_s: float) -> None:
    from ..analysis.status import statuses

    began = time.monotonic()
    while ranks and time.monotonic() - began < timeout_s:
        time.sleep(0.25 + len(ranks) / 500)
        may_answer = time.monotonic() - began < ANSWER_WITHIN_S
        ranks = [
            rank
            for rank in statuses(rank.attempt for rank in ranks)
            if rank.is_live and (not rank.beat.is_served if rank.beat.request == request.id else may_answer)
        ]
