"""Each phase's largest operators and kernels, the GPU's totals, and the collectives."""

from collections import Counter
from collections.abc import Iterator

from ...text import counted
from ...traces.digest import Digest, Work, add_up
from ..collectives import collective_rows
from ..report import Report, StreamReport, WorkRow
from ..run import RunData

ROWS_PER_PHASE = 10
ROWS_WITHOUT_PHASE = 25


def add_operators(report: Report, data: RunData) -> None:
    for name, digest in data.digests.items():
        report["streams"][name].update(traced_work(digest))
    report["collectives"] = collective_rows([one for matches in data.collectives.values() for one in matches])


def add_trace_warnings(report: Report, data: RunData) -> None:
    for stream in data.streams:
        digest = data.digests[stream.name]
        report["warnings"] += trace_warnings(digest, f"the traces of {stream.name}")
        if digest.steps and len(stream.device[0]) and not digest.gpu and not digest.lost_kernels:
            report["warnings"].append(
                f"The traces of {stream.name} hold no kernels, so the GPU's idle time is unknown. Another "
                "profiler, such as nsys, may hold CUPTI, or this user may not be allowed to use it."
            )


def trace_warnings(digest: Digest, traces: str = "the trace") -> Iterator[str]:
    if digest.lost_kernels:
        launched = digest.lost_kernels + (digest.gpu["kernels"] if digest.gpu else 0)
        yield (
            f"In {traces}, {digest.lost_kernels:,} of {counted(launched, 'kernel')} have no time, so the GPU "
            f"was busier than shown.{' No finding rests on its times.' if digest.lacks_many_kernels else ''}"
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
