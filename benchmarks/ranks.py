"""`report` and `status` on simulated records of 128 and 1,024 ranks by 1,000 steps, with one straggler."""

import json
import tempfile
from pathlib import Path

from composer_loopprof.store import live

from .measure import show
from .report import Command, scaling_rows
from .simulated import write_run

SIZES = (128, 1024)
STEPS = 1000
LATE_RANK = 117


def _plant(times):
    times["data"][LATE_RANK] += 0.02


def _write_heartbeats(folder):
    for rank, record in enumerate(sorted(folder.rglob("*.record"))):
        span = "data" if rank == LATE_RANK else "backward"
        stack = [f"job.py:{line} in {span}" for line in range(40)]
        beat = live.Heartbeat(state="running", stream="train", step=STEPS, span=span, span_s=90, stack=stack)
        live.rewrite(live.heartbeat_path(record), beat)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folders = {ranks: write_run(Path(scratch, str(ranks)), ranks, STEPS, _plant) for ranks in SIZES}
        reports = {ranks: Command("report", folder, "--format", "json") for ranks, folder in folders.items()}
        rows = scaling_rows("report", "ranks", reports, most_gb=2)
        for folder in folders.values():
            _write_heartbeats(folder)
        statuses = {ranks: Command("status", folder) for ranks, folder in folders.items()}
        rows += scaling_rows("status", "ranks", statuses, most_gb=2)
    first_group = statuses[max(SIZES)].output.splitlines()[2].split()[0]
    rows.append(("the first rank that `status` lists", first_group, "the hung one", first_group == "117"))
    for ranks, report in reports.items():
        found = [(f["kind"], f["rank"], f["subject"]) for f in json.loads(report.output)["findings"]]
        result = "; ".join(f"{kind}, rank {rank}, {subject}" for kind, rank, subject in found)
        is_right = found == [("straggler", LATE_RANK, "data")]
        rows.append((f"findings, {ranks:,} ranks", result, "only the planted one", is_right))
    show(rows)


if __name__ == "__main__":
    main()
