"""Each phase's largest operators and kernels, the GPU's totals, and the collectives."""

from collections import Counter
from collections.abc import Iterator

from msgspec import structs

from ...text import counted
from ...traces.digest import Calls, Digest, add_up
from ...traces.kernel_names import short_name
from ..collectives import collective_rows
from ..report import KernelRow, Report, StreamReport, WorkRow
from ..run import RunData
from ..tables import Column, Table

ROWS_PER_PHASE = 10
ROWS_WITHOUT_PHASE = 25


def add_operators(report: Report, data: RunData) -> None:
    for name, digest in data.digests.items():
        report["streams"][name].update(traced_work(digest))
    report["collectives"] = collective_rows([one for matches in data.collectives.values() for one in matches])


def collective_tables(report: Report) -> Iterator[Table]:
    columns = [
        Column("collective (traced steps)", "name"),
        Column("calls", "count", "count"),
        Column("transfer", "transfer_s", "seconds"),
        Column("wait", "wait_s", "seconds"),
        Column("last rank", "last_rank", "count"),
    ]
    csv = {
        f"collective_{part}": {"name": "name", "count": "count", "total_s": f"{part}_s"}
        for part in ("transfer", "wait")
    }
    note = "Transfer is the shortest time on any rank, and the rest is a wait for the last one."
    if rows := report.get("collectives"):
        yield Table("Collectives", None, columns, rows, "wait_s", csv, note)


def add_trace_warnings(report: Report, data: RunData) -> None:
    for stream in data.streams:
        digest = data.digests[stream.name]
        report["warnings"] += trace_warnings(digest, f"the traces of {stream.name}")
        if digest.steps and stream.device and not digest.gpu and not digest.lost_kernels:
            report["warnings"].append(
                f"The traces of {stream.name} hold no kernels, so the GPU's idle time is unknown. Another "
                "profiler, such as nsys, may hold CUPTI, or this user may not be allowed to use it."
            )


def trace_warnings(digest: Digest, traces: str = "the trace") -> Iterator[str]:
    rests = " No finding rests on its times." if digest.lacks_many_kernels else ""
    if digest.is_cut_short:
        yield (
            f"In {traces}, the GPU's records stop before the host's, so it was busier than shown.{rests} "
            "The profiler's buffers were probably full: trace fewer steps."
        )
    elif digest.lost_kernels:
        launched = digest.lost_kernels + (digest.gpu["kernels"] if digest.gpu else 0)
        yield (
            f"In {traces}, {digest.lost_kernels:,} of {counted(launched, 'kernel')} have no time, so the GPU "
            f"was busier than shown.{rests}"
        )
    if digest.is_mostly_start_up:
        yield (
            "Most of the trace is start-up, in which the GPU waits for long CUDA calls. To see training, "
            "give torch.profiler a schedule, and call its step()."
        )


def unmatched_collectives(report: Report, data: RunData) -> Iterator[str]:
    if len(data.ranks) > 1 and not report["collectives"]:
        yield (
            "A rank that is slow only in backward: no two ranks have traced the same collectives. Use "
            "`loopprof capture` on all ranks while the job runs."
        )


def traced_work(digest: Digest) -> StreamReport:
    return {
        "operators": [_work_row(row) for row in _largest(digest.operators)],
        "kernels": [_kernel_row(row) for row in _largest(digest.kernels)],
        "gpu": digest.measured_gpu,
    }


def _work_row(row: Calls) -> WorkRow:
    return WorkRow(name=row.name, phase=row.place[0] or None, count=row.count, self_s=row.self_s)


def _kernel_row(row: Calls) -> KernelRow:
    name, operator, module = short_name(row.name), row.operator or None, row.module or None
    return KernelRow(**_work_row(row), short_name=name, operator=operator, module=module)


def _largest(work: list[Calls]) -> list[Calls]:
    by_phase = add_up(structs.replace(row, place=row.place[:1]) for row in work)
    rows = []
    taken: Counter[str] = Counter()
    for row in sorted(by_phase, key=lambda row: -row.self_s):
        phase = row.place[0]
        taken[phase] += 1
        if taken[phase] <= (ROWS_PER_PHASE if phase else ROWS_WITHOUT_PHASE):
            rows.append(row)
    return rows
