"""What could not be seen in a run, and how to see it."""

from collections.abc import Callable, Iterator
from typing import Any

from ...text import counted, duration
from ..cpu import cpu_use
from ..findings.cpu import STARVED_SHARE
from ..findings.input import INPUT_SHARE
from ..findings.slowdown import LEAST_STEPS
from ..report import Report
from ..run import RunData
from .hot_lines import unseen_lines
from .job import unseen_repeats
from .model import unseen_flops
from .operators import unmatched_collectives

# So much of a run in the phase `other` leaves its findings in doubt.
UNEXPLAINED_SHARE = 0.3


def add_not_checked(report: Report, data: RunData) -> None:
    report["not_checked"] = [sentence for check in BLIND_SPOTS for sentence in check(report, data)]


def _time_in_no_phase(report: Report, data: RunData) -> Iterator[str]:
    run_s = sum(stream.wall_s for stream in data.streams)
    for name, stream in report["streams"].items():
        other: Any = stream["phases"].get("other")
        other = other["device"] if other and "device" in stream["step"] else other
        if not other or other["total_s"] < UNEXPLAINED_SHARE * run_s:
            continue
        explained_s = sum(row["seconds"] for row in report["findings"] if row["stream"] == name)
        if 2 * explained_s < other["total_s"]:
            cure = "Put profiler.marker() around the parts of the loop"
            if "forward" not in stream["phases"]:
                cure = (
                    "Call profiler.attach(model, optimizer=optimizer), or put markers around the loop's parts"
                )
            yield f"{other['share']:.0%} of {name} ({duration(other['total_s'])}) is in no phase. {cure}."


def _too_few_steps(report: Report, data: RunData) -> Iterator[str]:
    steps = max((int(stream.is_usual.sum()) for stream in data.streams), default=0)
    if steps < LEAST_STEPS:
        yield (
            f"Stalls and steps that get slower: the run has {counted(steps, 'step')} apart from start-up and "
            f"tracing, and {LEAST_STEPS} are needed. Run it for longer."
        )


def _no_trace(report: Report, data: RunData) -> Iterator[str]:
    if data.streams and not any(digest.steps for digest in data.digests.values()):
        on_gpu = data.streams[0].record.header.machine.get("gpu")
        what = "Operators, kernels and the GPU's idle time" if on_gpu else "Operators"
        yield f"{what}: this rank has no trace. Give it a schedule, or use `loopprof capture` while it runs."


def _covered_data_wait(report: Report, data: RunData) -> Iterator[str]:
    for name, stream in report["streams"].items():
        covered_s = stream.get("data_wait", {}).get("covered_s", 0.0)
        if covered_s >= INPUT_SHARE * stream["wall_s"] > 0 and not data.digests[name].gpu and stream["steps"]:
            yield (
                f"The cost of {duration(covered_s)} of data wait in {name}: the GPU had queued work, but may "
                "have run dry later in the step. A trace would tell."
            )


def _other_ranks(report: Report, data: RunData) -> Iterator[str]:
    world_size = data.run.header.world_size
    if len(data.ranks) < world_size:
        yield (
            f"Stragglers: {len(data.ranks):,} of {world_size:,} ranks were read. Run `loopprof report` on a "
            "folder that has the records of all."
        )


def _cpu(report: Report, data: RunData) -> Iterator[str]:
    for stream in sorted(data.streams, key=lambda stream: -stream.wall_s)[:1]:
        if (use := cpu_use(stream)) is None:
            yield "A lack of CPU, and the workers' memory: they are read on Linux, in runs of over a second."
        elif use.loop.waiting >= STARVED_SHARE and all(
            row["kind"] != "cpu_starved" for row in report["findings"]
        ):
            yield (
                f"The times on a free machine: the loop waited for a core for {use.loop.waiting:.0%} of "
                f"{stream.name}. Run it for a minute or more to see whether that lasts, and why."
            )


# Each gives whole sentences: what was not seen, why, and how to see it. They may read the whole report.
BLIND_SPOTS: list[Callable[[Report, RunData], Iterator[str]]] = [
    _time_in_no_phase,
    _too_few_steps,
    unseen_lines,
    _no_trace,
    _covered_data_wait,
    _other_ranks,
    unseen_repeats,
    unseen_flops,
    unmatched_collectives,
    _cpu,
]
