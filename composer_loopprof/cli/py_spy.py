"""The stack of a rank that holds the GIL. Only a reader outside the process can get that safely."""

import json
import os
import shutil
import subprocess
import sysconfig
from dataclasses import replace

from msgspec import structs

from ..analysis.status import RankStatus
from ..store.communication import Line
from ..store.live import Standstill
from ..text import storable
from ..whose_code import is_users_file

_MOST_RANKS = 4
_TIMEOUT_S = 3


def with_spied_stacks(ranks: list[RankStatus]) -> list[RankStatus]:
    """Adds the stacks of this node's silent ranks, if py-spy is installed and may read them."""
    silent = [one for one in ranks if one.state == "silent" and one.attempt.is_here][:_MOST_RANKS]
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if not silent or not (program := shutil.which("py-spy", path=path)):
        return ranks
    spied = {one.attempt.path: _spied(one, program) for one in silent}
    return [spied.get(one.attempt.path, one) for one in ranks]


def _spied(status: RankStatus, program: str) -> RankStatus:
    command = [program, "dump", "--nonblocking", "--json", "--pid", str(status.attempt.header.pid)]
    try:
        threads = json.loads(subprocess.run(command, capture_output=True, timeout=_TIMEOUT_S).stdout)
        # If none holds the GIL, the process is suspended. Its main thread is listed last.
        frames = max(reversed(threads), key=lambda thread: thread["owns_gil"])["frames"]
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return status
    lines = [Line(storable(one["filename"]), one["line"], storable(one["name"])) for one in reversed(frames)]
    where = next((one for one in reversed(lines) if is_users_file(one.file)), None)
    still = structs.replace(status.beat.standstill or Standstill(), where=where, threads=[], workers=[])
    stack = [f"{one.file}:{one.line} in {one.function}" for one in lines]
    return replace(status, beat=structs.replace(status.beat, stack=stack, standstill=still), is_spied_on=True)
