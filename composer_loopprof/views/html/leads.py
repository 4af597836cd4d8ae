"""The ways from a finding to its evidence elsewhere on the page."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...analysis.findings.base import Finding
from ...analysis.report import Where
from ...analysis.shortage import Shortage
from ...phases import PHASES
from ...store.schema import ALLOCATOR_RETRIES
from ...traces.digest import Digest
from . import evidence
from .steps import NamedSteps

# A lead has a `label`, the `rank` to show if that matters, and one of these:
#   section, with the `key` of a figure in it      table, with a row's `name` or a `phase`
#   own, a table of the finding's own rows         phase
#   gap, a key of `longest_gaps`                   counter
#   step, with its timeline                        flame, a graph's title
Lead = dict[str, Any]

_COUNTERS = {
    "GPU memory": "memory/cuda/allocated_gb",
    "process memory": "memory/process/rss_gb",
    "worker memory": "memory/workers/private_gb",
    "GPU clock": "gpu/clock_mhz",
    "allocator": "memory/cuda/reserved_gb",
}


@dataclass(frozen=True)
class Case:
    """A finding, with its stream's digest and steps, and the lack of memory that ended the job."""

    finding: Finding
    digest: Digest
    steps: NamedSteps | None
    shortage: Shortage | None


Way = Callable[[Case], Iterator[Lead]]


def phase_of(finding: Finding) -> str | None:
    if finding.claim.part:
        return finding.claim.part.phase
    return finding.subject if finding.subject in PHASES else None


def place_in_code(where: Where) -> str:
    return f"{where['file']}:{where['line']} in {where['function']}"


def _to(label: str, **target: str) -> Way:
    return lambda case: iter([{"label": label, **target}])


def _on_its_rank(way: Way) -> Way:
    """Leads to the rank that the finding names, if it names one."""

    def on_rank(case: Case) -> Iterator[Lead]:
        rank = case.finding.rank
        for lead in way(case):
            yield lead if rank is None else {**lead, "label": f"{lead['label']} on rank {rank}", "rank": rank}

    return on_rank


def _own(label: str, make: Callable[[Case], evidence.OwnTable | None]) -> Way:
    return lambda case: iter([{"label": label, "own": table}] if (table := make(case)) else [])


@_on_its_rank
def _line(case: Case) -> Iterator[Lead]:
    if where := case.finding.where:
        yield {"label": "the line", "table": "Lines", "name": place_in_code(where)}


def _module(case: Case) -> Iterator[Lead]:
    if module := case.finding.module:
        yield {"label": f"module {module}", "table": "Modules", "name": module}


def _part(case: Case) -> Iterator[Lead]:
    """Leads to the callback, the collections or the phase that the finding is about."""
    cost = case.finding.claim.part
    if cost and cost.event is not None:
        yield {"label": cost.name, "table": "Callbacks", "name": cost.name}
    elif cost and cost.kind == "gc":
        yield {"label": cost.name, "table": "Markers", "name": cost.name}
    elif phase := phase_of(case.finding):
        yield {"label": f"phase {phase}", "phase": phase}


def _marker(case: Case) -> Iterator[Lead]:
    yield {"label": f"marker {case.finding.subject}", "table": "Markers", "name": case.finding.subject}


@_on_its_rank
def _late_phase(case: Case) -> Iterator[Lead]:
    if (phase := phase_of(case.finding)) and case.finding.stream:
        yield {"label": f"phase {phase}", "table": "Phases", "name": phase}


def _operators(case: Case) -> Iterator[Lead]:
    """Leads to the host's operators, for a finding that is not about calls on a GPU."""
    finding = case.finding
    if finding.subject.startswith("aten::") and not finding.claim.operators:
        yield {"label": finding.subject, "table": "Operators", "name": finding.subject}
    elif not finding.claim.operators:
        yield {"label": "the operators", "table": "Operators", "phase": phase_of(finding)}


def _counter(case: Case) -> Iterator[Lead]:
    if counter := _COUNTERS.get(case.finding.subject):
        name = "reserved memory" if case.finding.subject == "allocator" else case.finding.subject
        yield {"label": f"the {name} over the steps", "counter": counter}


def _growth(case: Case) -> Iterator[Lead]:
    if case.shortage and case.shortage.growth:
        name = "GPU memory" if case.shortage.on_gpu else "process memory"
        yield {"label": "the growth", "counter": _COUNTERS[name]}


def _worst_step(case: Case) -> Iterator[Lead]:
    stream = case.finding.stream
    if stream and case.steps and (row := _worst_row(case.finding)) is not None:
        what = "step" if stream.is_step[row] else "the pause at step"
        yield {"label": f"{what} {stream.numbers[row]:,}", "step": case.steps.entry(row)}


def _worst_row(finding: Finding) -> int | None:
    """Finds the row in which the finding took longest, start-up aside. Its line must have been seen there."""
    stream, cost = finding.stream, finding.claim.part
    if (
        stream
        and finding.subject == "allocator"
        and (retries := stream.quantity(ALLOCATOR_RETRIES)) is not None
    ):
        return int((stream.times.seconds * (stream.is_usual & (retries > 0))).argmax())
    if not stream or not cost:
        return None
    seconds = cost.seconds * evidence.claimed_rows(finding.claim)
    if (sampled := finding.sampled) and not sampled.line.in_worker:
        samples, line = stream.stacks.in_phase(cost.phase) if cost.phase else stream.stacks, sampled.line
        is_its = samples.have(lambda one: (one.file, one.line) == (line.file, line.line))
        rows, weights = samples.entries["row"], samples.entries["seconds"]
        its_s, all_s = (np.bincount(rows, one, len(seconds)) for one in (weights * is_its, weights))
        seconds = seconds * its_s / all_s.clip(1e-9)
    return int(seconds.argmax()) if seconds.max() > 0 else None


def _gpu(key: str) -> Way:
    return _to("the GPU's step", section="limit", key=key)


def _lost_to_syncs(case: Case) -> Iterator[Lead]:
    """A few long waits claim a share of the idle time, and many short ones all of it."""
    return _gpu("host_sync" if case.finding.claim.share < 1 else "idle")(case)


_ITS_STEPS = _own("its steps", lambda case: evidence.steps_table(case.finding, case.steps))
_ITS_CALLS = _own("its calls", lambda case: evidence.calls_table(case.finding, case.digest))
_STEPS = _to("the step times", section="steps")
_LIFETIME = _to("the job's life", section="lifetime")
_COLLECTIVES = _to("the collectives", table="Collectives")
_GAP = _to("the longest gap", gap="idle")
_IN_A_PART = (_ITS_STEPS, _line, _part, _worst_step)
_BUSY_GPU = (_ITS_CALLS, _module, _to("the roofline", section="roofline"))

# The first of each kind shows the finding's own figure.
WAYS: dict[str, tuple[Way, ...]] = {
    "input_bound": (*_IN_A_PART, _gpu("data tile"), _to("the longest wait", gap="data")),
    **dict.fromkeys(("epoch_start_stall", "slow_callback", "slow_checkpoint", "gc_pauses"), _IN_A_PART),
    "slow_code": (_line, _marker, _part, _worst_step),
    "small_operators": (_line, _operators, _worst_step),
    "stalls": (*_IN_A_PART, _counter),
    "slowdown": (
        _own("its growth", lambda case: evidence.growth_table(case.finding)),
        _ITS_STEPS,
        _counter,
        _STEPS,
        _line,
        _part,
        _worst_step,
    ),
    "slow_eval": (_to("its time", section="phases", key="in all"), _STEPS),
    "padding": (_to("the share of padding", section="phases", key="padding"),),
    "cpu_starved": (
        _own("who gets the CPU", lambda case: evidence.cpu_table(case.finding)),
        _to("the use of the CPU", counter="cpu/process/cpu_percent"),
        _STEPS,
    ),
    "debug_mode": (_gpu("idle"), _to("the stack samples", flame="Python"), _STEPS),
    "recompiles": (_to("each compile", table="Compiles"), _STEPS),
    "graph_breaks": (_own("each break", lambda case: evidence.breaks_table(case.finding)), _gpu("idle")),
    "slow_start": (_LIFETIME, _line),
    "lost_work": (_LIFETIME,),
    "straggler": (
        _to("the ranks", section="ranks"),
        _late_phase,
        _line,
        _COLLECTIVES,
        _on_its_rank(_to("the timeline", gap="")),
    ),
    "gpu_idle": (_gpu("idle"), _GAP, _line, _module),
    "host_sync": (
        _lost_to_syncs,
        _own("the waits", lambda case: evidence.waits_table(case.digest)),
        _to("the longest gap", gap="sync"),
        _line,
        _module,
    ),
    "slow_copies": (
        _own("the copies", lambda case: evidence.copies_table(case.digest)),
        _to("the longest copy", gap="copy"),
        _line,
    ),
    "exposed_communication": (_gpu("communication"), _to("the longest one", gap="collective"), _COLLECTIVES),
    "autotuning": (_own("the searches", lambda case: evidence.searches_table(case.digest)), _GAP, _module),
    **dict.fromkeys(
        ("unfused_attention", "unfused_operators", "unaligned_shapes", "memory_layout", "slow_kernel"),
        _BUSY_GPU,
    ),
    # These three are also found on the host.
    "unfused_optimizer": (_ITS_CALLS, _ITS_STEPS, _operators, _line),
    "full_precision": (*_BUSY_GPU, _operators),
    "recomputation": (_ITS_CALLS, _line, _module, _STEPS),
    "out_of_memory": (
        _to("memory when it ran out", section="shortage"),
        _on_its_rank(_growth),
        _on_its_rank(_to("the peak", section="memory")),
    ),
    "memory_growth": (_counter, _to("the peak", section="memory")),
    "hang": (_to("who waits for whom", section="waits"), _to("the stacks", section="state")),
}


def leads_of(case: Case) -> list[Lead]:
    """Gives the finding's leads. The page leaves out those that would lead to nothing."""
    return [lead for way in WAYS.get(case.finding.kind, ()) for lead in way(case)]
