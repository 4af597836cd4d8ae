"""Each phase's largest operators and kernels, and the GPU's totals."""

from collections import Counter

from ...traces.digest import Digest, Work, add_up
from ..report import Report, StreamReport, WorkRow
from ..run import RunData

ROWS_PER_PHASE = 10
ROWS_WITHOUT_PHASE = 25


def add_operators(report: Report, data: RunData) -> None:
    for name, digest in data.digests.items():
        report["streams"][name].update(traced_work(digest))


def traced_work(digest: Digest) -> StreamReport:
    return {"operators": _largest(digest.operators), "kernels": _largest(digest.kernels), "gpu": digest.gpu}


def _largest(work: list[Work]) -> list[WorkRow]:
    by_phase = add_up(Work(row.place[:1], row.name, row.count, row.self_s) for row in work)
    rows = []
    taken: Counter[str] = Counter()
    for row in sorted(by_phase, key=lambda row: -row.self_s):
        phase = row.place[0]
        taken[phase] += 1
        if taken[phase] <= (ROWS_PER_PHASE if phase else ROWS_WITHOUT_PHASE):
            rows.append(WorkRow(name=row.name, phase=phase or None, count=row.count, self_s=row.self_s))
    return rows
