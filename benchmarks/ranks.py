"""`loopprof report` on simulated records of 128 and 1,024 ranks by 1,000 steps, with one straggler."""

import json
import tempfile
from pathlib import Path

from .measure import show
from .report import Command, scaling_rows
from .simulated import write_run

SIZES = (128, 1024)
STEPS = 1000
LATE_RANK = 117


def _plant(times):
    times["data"][LATE_RANK] += 0.02


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folders = {ranks: write_run(Path(scratch, str(ranks)), ranks, STEPS, _plant) for ranks in SIZES}
        reports = {ranks: Command("report", folder, "--format", "json") for ranks, folder in folders.items()}
        rows = scaling_rows("report", "ranks", reports, most_gb=2)
    for ranks, report in reports.items():
        found = [(f["kind"], f["rank"], f["subject"]) for f in json.loads(report.output)["findings"]]
        result = "; ".join(f"{kind}, rank {rank}, {subject}" for kind, rank, subject in found)
        is_right = found == [("straggler", LATE_RANK, "data")]
        rows.append((f"findings, {ranks:,} ranks", result, "only the planted one", is_right))
    show(rows)


if __name__ == "__main__":
    main()
