"""`report` and `status` on simulated records of 128 and 1,024 ranks by 1,000 steps, with one that is late."""

import json
import os
import tempfile
import time
from pathlib import Path

from composer_loopprof.store import live
from composer_loopprof.store.communication import Communication, Group, Line, Operation
from composer_loopprof.text import ranges

from .measure import show
from .report import Command, scaling_rows
from .simulated import write_run

SIZES = (128, 1024)
STEPS = 1000
LATE_RANK = 117
TENSOR_PARALLEL, STAGES = 8, 4
MOST_S, SCREEN_LINES = 2, 30


def _plant(times):
    times["data"][LATE_RANK] += 0.02


def _groups_of(rank, ranks):
    """Gives a rank's tensor, pipeline and data parallel groups, by kind."""
    stage = ranks // STAGES
    first = rank // stage * stage + rank % TENSOR_PARALLEL
    return {
        "tp": range(rank - rank % TENSOR_PARALLEL, rank - rank % TENSOR_PARALLEL + TENSOR_PARALLEL),
        "pp": range(rank % stage, ranks, stage),
        "dp": range(first, first + stage, TENSOR_PARALLEL),
    }


def _communication(rank, ranks):
    """The late rank's tensor parallel group waits for it, their stage for them, and the others for that."""
    kinds = _groups_of(rank, ranks)
    names = {kind: f"{kind}{members[0]}" for kind, members in kinds.items()}
    groups = {names[kind]: Group(kind, ranges(kinds[kind]), 811, is_recorded=True) for kind in kinds}
    stage, late_stage = (one // (ranks // STAGES) for one in (rank, LATE_RANK))
    if rank == LATE_RANK:
        return Communication(groups)
    if stage != late_stage:
        peer = kinds["pp"][stage + (1 if stage < late_stage else -1)]
        return Communication(
            groups, [Operation(names["pp"], "recv", is_p2p=True, peer=peer, is_on_device=True)]
        )
    name = names["tp" if LATE_RANK in kinds["tp"] else "dp"]
    groups[name].entered = 812
    return Communication(groups, [Operation(name, "all_reduce", 812, is_on_device=True)])


def _write_heartbeats(folder):
    records = sorted(folder.rglob("*.record"))
    for rank, record in enumerate(records):
        span = "data" if rank == LATE_RANK else "backward"
        stack = [f"job.py:{line} in {span}" for line in range(40)]
        beat = live.Heartbeat(state="running", stream="train", step=STEPS, span=span, span_s=90, stack=stack)
        beat.standstill = live.Standstill(90, Line("job.py", 39, span))
        beat.communication = _communication(rank, len(records))
        live.rewrite(live.heartbeat_path(record), beat)
        os.utime(live.heartbeat_path(record), (time.time() + 3600,) * 2)  # so that it stays fresh


def hang_rows(folder):
    """Gives the rows on `status` for a job of which one rank hangs."""
    _write_heartbeats(folder)
    text, data = Command("status", folder), Command("status", folder, "--format", "json")
    seconds, _ = min(text() for _ in range(3)), data()
    hang, lines = json.loads(data.output)["hang"], len(text.output.splitlines())
    is_right = hang["collective"] == "all_reduce" and hang["missing_ranks"] == [LATE_RANK]
    return [
        (
            "`status` on a hang in three kinds of group",
            f"{seconds:.2f} s",
            f"under {MOST_S} s",
            seconds < MOST_S,
        ),
        ("its lines", lines, f"at most {SCREEN_LINES}", lines <= SCREEN_LINES),
        ("the ranks that it blames", ranges(hang["missing_ranks"]), "only the hung one", is_right),
    ]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folders = {ranks: write_run(Path(scratch, str(ranks)), ranks, STEPS, _plant) for ranks in SIZES}
        reports = {ranks: Command("report", folder, "--format", "json") for ranks, folder in folders.items()}
        rows = scaling_rows("report", "ranks", reports, most_gb=2)
        for folder in folders.values():
            _write_heartbeats(folder)
        statuses = {ranks: Command("status", folder) for ranks, folder in folders.items()}
        rows += scaling_rows("status", "ranks", statuses, most_gb=2)
        rows += hang_rows(folders[max(SIZES)])
    for ranks, report in reports.items():
        found = [(f["kind"], f["rank"], f["subject"]) for f in json.loads(report.output)["findings"]]
        result = "; ".join(f"{kind}, rank {rank}, {subject}" for kind, rank, subject in found)
        is_right = found == [("straggler", LATE_RANK, "data")]
        rows.append((f"findings, {ranks:,} ranks", result, "only the planted one", is_right))
    show(rows)


if __name__ == "__main__":
    main()
