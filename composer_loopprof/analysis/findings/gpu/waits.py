"""Waits for the GPU that cost the host's own time: a cache that is emptied, and many small syncs."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from ....phases import PHASES
from ....text import duration
from ....traces.call_sites import CallSite
from ....traces.node import Node
from ....traces.queries import Row, query
from ....traces.tree import Tree
from ...samples import Samples
from ...stacks import Work
from ...streams import Stream
from ..base import LEAST_SHARE, Context, Finding, SampledLine
from ..code import EMPTY_CACHE, EMPTY_CACHE_ADVICE
from ..places import line_of_excess
from .idle import sync_advice
from .lines import LEAST_SAMPLES
from .traced import Traced, described, traced_gpus, where_of
from .untraced import untraced_idle

# A step of a healthy job waits a few times, for its loss, its scaler and its metrics.
MANY_WAITS = 20
# Operators that wait explain the idle time if they take this much of it.
_SHARE_OF_IDLE = 0.25
_EMPTIED = "The GPU's cache is emptied in each step"
_FREE, _MALLOC = ("cudaFree", "hipFree"), ("cudaMalloc", "hipMalloc")


class Waits(Row):
    """The calls in which the host waits for the GPU, by the operator that the user called, if any."""

    name: str
    frame: str
    module: str
    phase: str
    # The host's time in that operator, less the time for which the GPU still had earlier work.
    seconds: float


@query(Waits)
def waits_for_the_gpu(tree: Tree) -> Iterator[Waits]:
    covered: defaultdict[Node, float] = defaultdict(float)
    for call, microseconds in tree.device.waits:
        operators = [one for one in call.operators() if one.name.startswith("aten::")]
        covered[operators[-1] if operators else call] += microseconds
    for call, microseconds in covered.items():
        yield Waits(call.name, call.line, call.module, call.place[0], max(0.0, call.dur - microseconds) / 1e6)


def emptied_cache(context: Context) -> Iterator[Finding]:
    """Finds `torch.cuda.empty_cache()` in each step. torch's own frees lie inside its operators."""
    yield from _emptied_in_traces(context)
    yield from _emptied_in_samples(context)


def _emptied_in_traces(context: Context) -> Iterator[Finding]:
    for traced in traced_gpus(context):
        steps, rows = traced.digest.steps, traced.digest.rows(waits_for_the_gpu) or []
        frees = [row for row in rows if row.name in _FREE]
        if not steps or (count := sum(row.count for row in frees)) < steps:
            continue
        calls = [row for row in traced.digest.operators if row.name in _FREE + _MALLOC]
        lost_s = min(traced.idle_s, sum(row.self_s for row in calls))
        if not traced.matters(lost_s, LEAST_SHARE):
            continue
        mallocs, free = sum(row.count for row in calls if row.name in _MALLOC), frees[0].name
        evidence = (
            f"{EMPTY_CACHE}() leads to {count // steps:,} {free} and {mallocs // steps:,} "
            f"{_MALLOC[_FREE.index(free)]} calls a step, which leave the GPU idle for {traced.amount(lost_s)}"
        )
        claim = replace(traced.idle_claim(lost_s, LEAST_SHARE), is_one_line=True)
        source = CallSite(EMPTY_CACHE, frees[0].frame, "", "", count, lost_s)
        found = traced.finding("host_sync", _EMPTIED, claim, evidence, EMPTY_CACHE_ADVICE, source)
        lines = _in_empty_cache(traced.stream).lines() if traced.stream else []
        yield replace(found, sampled=SampledLine(lines[0])) if lines else found


def _emptied_in_samples(context: Context) -> Iterator[Finding]:
    """Without a trace, what the new allocations cost is not known, so this claims all the idle time."""
    for stream in context.streams:
        samples, claim = _in_empty_cache(stream), untraced_idle(stream, context)
        seconds = samples.seconds / stream.is_usual.sum()
        if claim and len(samples) >= LEAST_SAMPLES and context.matters(seconds * stream.step_count):
            evidence = (
                f"In {stream.name}, {EMPTY_CACHE}() takes about {duration(seconds)} a step, and the memory "
                f"must then be allocated again. The GPU is idle for up to "
                f"{duration((claim.seconds or 0.0) / stream.step_count)} a step"
            )
            claim = replace(claim, saves=None, least_s=context.least_s(), is_one_line=True)
            sampled = SampledLine(samples.lines()[0])
            yield Finding(
                "host_sync", _EMPTIED, EMPTY_CACHE, claim, evidence, EMPTY_CACHE_ADVICE, sampled=sampled
            )


def _in_empty_cache(stream: Stream) -> Samples:
    samples = stream.stacks.in_rows(stream.is_usual)
    return samples[samples.have(lambda one: one.calls == "torch.empty_cache")]


def many_syncs(context: Context) -> Iterator[Finding]:
    """Finds a host that waits so often that it never gets ahead, although each wait is short.

    It claims all the idle time, since no cure for slow launches works across such waits. A fix is expected
    to save the host's time in the operators that wait.
    """
    for traced in traced_gpus(context):
        steps, rows = traced.digest.steps, traced.digest.rows(waits_for_the_gpu) or []
        rows = [row for row in rows if row.name.startswith("aten::")]
        if not steps or (count := sum(row.count for row in rows) // steps) < MANY_WAITS:
            continue
        # Tracing slows these operators as it does the rest of a step.
        own_s = sum(row.seconds for row in rows) * min(1.0, traced.whole_s / traced.digest.steps_s)
        if own_s < _SHARE_OF_IDLE * traced.idle_s or not traced.matters(
            min(own_s, traced.idle_s), LEAST_SHARE
        ):
            continue
        # The waits in backward follow from a line in forward.
        largest = max(rows, key=lambda row: (row.phase != "backward", row.seconds))
        source = CallSite(largest.name, largest.frame, largest.module, largest.phase, count, own_s)
        sampled = _line_of_waits(traced, source)
        where = sampled.line.where if sampled else where_of(source)
        if where and any(found.where == where for found in context.found):
            continue
        evidence = (
            f"the host waits for the GPU {count:,} times a step, for example at {described(source)}, so it "
            f"never gets ahead. The GPU is idle for {traced.amount(traced.idle_s)}"
        )
        advice, fix = sync_advice(traced, source)
        found = traced.finding(
            "host_sync",
            "The host waits for the GPU again and again",
            replace(traced.idle_claim(traced.idle_s, LEAST_SHARE), saves=min(1.0, own_s / traced.idle_s)),
            evidence,
            advice,
            source,
            remarks=f"The host spends {traced.amount(own_s)} in the operators that wait.",
            fix=fix,
        )
        yield replace(found, sampled=sampled)


def _line_of_waits(traced: Traced, source: CallSite) -> SampledLine | None:
    """Gives the user's line that spends most on operators of its own in the source's phase."""
    if not (stream := traced.stream) or source.region not in PHASES:
        return None
    samples = stream.stacks.in_rows(stream.is_step & ~stream.is_start_up).in_phase(source.region)
    samples = samples[samples.have(lambda one: one.is_users and one.work is not Work.MODEL)]
    if where := where_of(source):
        samples = samples[samples.have(lambda one: one.function == where["function"])]
    sampled = line_of_excess(samples, samples[:0], 0.0, 0.0)
    return SampledLine(sampled.line) if sampled and sampled.line.count >= LEAST_SAMPLES else None
