"""What could not be seen in a run, and how to see it."""

from collections.abc import Callable, Iterator

from ...store.schema import CYCLE_LEFT_OUT, UNREAD_MASKS
from ...text import counted, duration, size
from ..cpu import cpu_use
from ..findings.cpu import STARVED_SHARE
from ..findings.input import INPUT_SHARE
from ..findings.slowdown import LEAST_STEPS
from ..pipelines import is_pipelined
from ..report import Report
from ..run import RunData
from ..shortage import last_sample
from .hot_lines import unseen_lines
from .job import unseen_repeats
from .kernel_rules import unseen_kernels
from .model import unseen_flops
from .operators import unmatched_collectives

# So much of a run in the phase `other` leaves its findings in doubt.
UNEXPLAINED_SHARE = 0.3


def add_not_checked(report: Report, data: RunData) -> None:
    report["not_checked"] = [sentence for check in BLIND_SPOTS for sentence in check(report, data)]


def _time_in_no_phase(report: Report, data: RunData) -> Iterator[str]:
    run_s = sum(sum(stream.steady_phases.values()) for stream in data.streams)
    for stream in data.streams:
        name, phases = stream.name, stream.steady_phases
        other_s = phases.get("other", 0.0)
        explained_s = sum(row["seconds"] for row in report["findings"] if row["stream"] == name)
        if stream.is_rollout:
            if sum(phases.values()) >= UNEXPLAINED_SHARE * run_s > 0:
                yield (
                    f"Whether the rollouts, which are {sum(phases.values()) / run_s:.0%} of the run, could "
                    "be quicker. Their lines show what they spend it on. If that is the model, step more "
                    "environments with each call; if it is the environments, step them in parallel."
                )
        elif other_s >= UNEXPLAINED_SHARE * run_s and 2 * explained_s < other_s:
            cure = "Put profiler.marker() around the parts of the loop"
            if "forward" not in phases:
                cure = (
                    "Call profiler.attach(model, optimizer=optimizer), or put markers around the loop's parts"
                )
            share = other_s / sum(phases.values())
            yield f"{share:.0%} of {name} ({duration(other_s)}) is in no phase. {cure}."


def _unseen_error(report: Report, data: RunData) -> Iterator[str]:
    if report.get("state") != "failed" or (data.error and data.error["type"]) or data.shortage:
        return
    for stream in data.streams[:1]:
        used, reserved = (
            last_sample(stream.record, "memory/cuda", f"{key}_gb") for key in ("allocated", "reserved")
        )
        if used and reserved:
            yield (
                "Whether the job ran out of GPU memory: the record does not have its error. At the last "
                f"reading, torch held {size(used)} and had reserved {size(reserved)}."
            )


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
        why = "this rank has no trace"
        if left_out := [event for event in data.streams[0].record.events if event.kind == CYCLE_LEFT_OUT]:
            why = "auto_schedule took no trace, because " + (
                "a step calls the model so often that tracing it would exceed the budget"
                if (share := left_out[-1].details["lasting_share"]) is None
                else "the host has no time to spare and tracing kernels would slow all later steps by an "
                f"estimated {share:.0%}"
            )
        yield f"{what}: {why}. To get one, set a cyclic_schedule, or run `loopprof capture` during the job."


def _covered_data_wait(report: Report, data: RunData) -> Iterator[str]:
    for name, stream in report["streams"].items():
        covered_s = stream.get("data_wait", {}).get("covered_s", 0.0)
        if covered_s >= INPUT_SHARE * stream["wall_s"] > 0 and not data.digests[name].gpu and stream["steps"]:
            yield (
                f"The cost of {duration(covered_s)} of data wait in {name}: the GPU had queued work, but may "
                "have run dry later in the step. A trace would tell."
            )


def _unread_masks(report: Report, data: RunData) -> Iterator[str]:
    for stream in data.streams:
        if stream.quantity(UNREAD_MASKS) is not None:
            yield (
                f"Padding in {stream.name}: its attention masks were on the GPU already, where counting them "
                "would launch kernels. Have the loader give batches on the CPU."
            )


def _generation(report: Report, data: RunData) -> Iterator[str]:
    for stream in data.streams:
        if stream.generates and stream.step_count >= LEAST_STEPS:
            yield (
                f"Stalls and steps that get slower in {stream.name}: a call takes as long as its longest "
                "answer. Its slowest steps are listed."
            )


def _other_ranks(report: Report, data: RunData) -> Iterator[str]:
    world_size = data.run.header.world_size
    if world_size > 1 and is_pipelined(data.streams):
        yield (
            "Stragglers: the ranks are stages of a pipeline, which do unlike work. Compare the copies of one "
            "stage with --rank."
        )
    elif len(data.ranks) < world_size:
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
                f"How fast the job is on a free machine: the loop waited for a core for "
                f"{use.loop.waiting:.0%} of {stream.name}. Run it for a minute or more to see whether that "
                "lasts, and why."
            )


# Each gives whole sentences: what was not seen, why, and how to see it. They may read the whole report.
BLIND_SPOTS: list[Callable[[Report, RunData], Iterator[str]]] = [
    _unseen_error,
    _time_in_no_phase,
    _too_few_steps,
    unseen_lines,
    _no_trace,
    _covered_data_wait,
    _unread_masks,
    _generation,
    _other_ranks,
    unseen_repeats,
    unseen_flops,
    unseen_kernels,
    unmatched_collectives,
    _cpu,
]
