"""Python loops over operators so small that calling them is most of their time."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ...phases import PHASES
from ...text import duration, phase_name
from ..costs import Cost
from ..report import Fix
from ..samples import Samples
from ..stacks import Work
from .base import Claim, Context, Finding, SampledLine
from .code import CODE_SHARE, LEAST_SAMPLES
from .debug_modes import graph_nodes
from .places import samples_in

LEAST_OPERATORS = 200
# A call takes a few microseconds, and several times that on a busy machine.
SMALL_S = 40e-6

ADVICE = (
    "Replace the loop with operators on whole tensors: broadcasting, indexing, torch.vmap or torch._foreach. "
    "If each turn needs the one before, try a fused module such as nn.LSTM, or torch.compile."
)
_BUILD_THE_GRAPH = ("forward", "loss")


def small_operators(context: Context) -> Iterator[Finding]:
    """Finds phases that run many small operators, and spend most of their time in one loop."""
    for cost in context.costs("phase"):
        stream = cost.stream
        if cost.phase in ("data", "backward") or (count := _operators(cost, context)) < LEAST_OPERATORS:
            continue
        host_s = _host_s(cost)
        is_paced_by_host = cost.usual.mean() <= 1.25 * host_s
        if host_s > SMALL_S * count or not is_paced_by_host:
            continue
        samples = samples_in(cost).in_rows(stream.is_usual)
        inside = _in_largest_loop(samples, cost)
        # A deep model has many operators too, so one loop must have half of the phase.
        if len(inside) < LEAST_SAMPLES or 2 * inside.seconds < samples.seconds:
            continue
        if 2 * inside[inside.have(lambda one: one.work is Work.LIBRARY)].seconds > inside.seconds:
            continue
        own_s = cost.total_s * inside.seconds / samples.seconds
        phases = {one.phase: one for one in context.parts_of(stream) if one.kind == "phase"}
        backward, backward_s = phases.get("backward"), _backward_s(cost, own_s, phases)
        if context.matters(own_s + backward_s, CODE_SHARE):
            line = inside.lines()[0]
            evidence = (
                f"In {stream.name}, {phase_name(cost.phase)} runs about {count:,} operators a step, "
                f"one every {duration(host_s / count)}. One Python loop takes "
                f"{duration(own_s / stream.step_count)} a step"
            )
            if backward_s:
                evidence += f", and about {duration(backward_s / stream.step_count)} more in backward"
            spread = {backward: backward_s} if backward and backward_s else {}
            claim = Claim(stream, own_s + backward_s, cost, spread, is_one_line=True)
            title, sampled = (
                "A Python loop runs many small operators",
                SampledLine(line, line.seconds / inside.seconds),
            )
            fix = Fix(id="compile", value="default") if cost.phase == "forward" else None
            yield Finding(
                "small_operators", title, line.function, claim, evidence, ADVICE, fix=fix, sampled=sampled
            )


def _host_s(cost: Cost) -> float:
    return float(cost.stream.host.phase(cost.phase)[cost.stream.is_usual].mean())


def _operators(cost: Cost, context: Context) -> int:
    """Counts a step's operators in the phase: from the traces, or else those that autograd recorded."""
    digest = context.digests[cost.stream.name]
    if digest.steps:
        return sum(row.count for row in digest.operators if row.place[0] == cost.phase) // digest.steps
    return graph_nodes(cost.stream) if cost.phase != "optimizer" else 0


def _in_largest_loop(samples: Samples, cost: Cost) -> Samples:
    """Gives the samples under the loop that has the most. One that spans phases is the training loop."""
    stream, loops = cost.stream, cost.stream.record.loops

    def around(stack: int) -> set[tuple[str, tuple[int, int]]]:
        frames = (frame for frame in stream.record.stacks[stack] if not frame.package)
        return {(one.file, loop) for one in frames for loop in loops.get((one.file, one.line), ())}

    entries = stream.stacks.entries
    is_elsewhere = np.isin(entries["phase"], [PHASES.index("data"), PHASES.index("backward")])
    outer = {loop for stack in set(entries["stack"][is_elsewhere].tolist()) for loop in around(stack)}
    stacks = defaultdict(list)
    for stack in sorted(set(samples.entries["stack"].tolist())):
        for loop in sorted(around(stack) - outer):
            stacks[loop].append(stack)
    under = [samples[np.isin(samples.entries["stack"], chosen)] for chosen in stacks.values()]
    return max(under, key=lambda one: one.seconds, default=samples[np.zeros(len(samples), bool)])


def _backward_s(cost: Cost, own_s: float, phases: dict[str, Cost]) -> float:
    """Estimates the loop's part of backward, as the part that it has of building the graph."""
    totals = {name: one.total_s for name, one in phases.items()}
    if cost.phase == "optimizer" or graph_nodes(cost.stream) < LEAST_OPERATORS:
        return 0.0
    building_s = sum(totals.get(phase, 0.0) for phase in {*_BUILD_THE_GRAPH, cost.phase})
    return totals.get("backward", 0.0) * own_s / building_s
