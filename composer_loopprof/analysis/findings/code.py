"""Lines and markers that take much of the run, and are not the model's arithmetic."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from pathlib import PurePath

import numpy as np

from ...phases import PHASES
from ...store.schema import WAITING
from ...text import TOP_LEVEL, counted, duration
from ..costs import Cost
from ..samples import Line, Samples
from ..stacks import Work
from .base import Claim, Context, Finding, SampledLine
from .places import samples_in

CODE_SHARE = 0.1
# Fewer samples may be chance, unless they stand for long: a call that holds the GIL gives only one.
LEAST_SAMPLES, LONG_SAMPLES_S = 8, 0.5
# Here, whatever is done with tensors is the model's arithmetic.
_MODEL_PHASES = ("to_device", "forward", "loss", "backward", "optimizer")

EMPTY_CACHE = "torch.cuda.empty_cache"
EMPTY_CACHE_ADVICE = (
    f"Remove {EMPTY_CACHE}(): torch uses its cached memory again. If memory is in fragments, set "
    "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
)
# By what a line calls, as the samples name it.
_ADVICE_BY_CALL = {
    "torch.empty_cache": EMPTY_CACHE_ADVICE,
    "torch.save": "Save less often, or copy the state and save the copy in a background thread.",
}
_COMPUTING_ADVICE = "Do it less often, on less data, or once ahead of training."
_LOOP_ADVICE = "If it loops in Python, use one call on the whole array or tensor."
_WAITING_ADVICE = (
    "Do it less often, or hand it to a background thread, so that the loop does not wait for it."
)
_MARKER_ADVICE = "Do that marker's work less often, make it cheaper, or move it to a thread."


def slow_code(context: Context) -> Iterator[Finding]:
    """Finds slow lines and markers in each phase, and between steps. Data and callbacks have own rules."""
    for cost in context.costs("phase"):
        if cost.phase == "data" or not context.matters(cost.total_s, CODE_SHARE):
            continue
        yield from list(_from_samples(cost, context)) or _from_markers(cost, context)


def _from_samples(cost: Cost, context: Context) -> Iterator[Finding]:
    if not len(cost.stream.stacks):
        return
    left = _suspects(cost, context)
    for group in (_of_largest_line, _of_largest_marker):
        while len(left):
            is_chosen = group(left, cost)
            chosen = left[is_chosen]
            is_certain = len(chosen) >= LEAST_SAMPLES or chosen.seconds >= LONG_SAMPLES_S
            if not is_certain or not context.matters(chosen.seconds, CODE_SHARE):
                break
            yield _finding(cost, chosen)
            left = left[~is_chosen]


def _suspects(cost: Cost, context: Context) -> Samples:
    """Gives the samples that are not arithmetic, each with the seconds that it cost the whole run."""
    stream, samples = cost.stream, samples_in(cost)
    samples = samples[~samples.are_in_gc_collect()]  # a part of its own
    host = stream.host.phase(cost.phase)
    parts = []
    for rows, lost_s in (
        (stream.is_usual, stream.in_steps_s(cost.seconds)),
        (~stream.is_step & ~stream.is_start_up, float(cost.between.sum())),
    ):
        entries = samples.in_rows(rows).entries
        timed_s, host_s = float(cost.seconds[rows].sum()), float(host[rows].sum())
        if (
            timed_s > 1.25 * host_s
        ):  # the GPU is busy with this phase for longer, so only its idle time is lost
            lost_s = min(lost_s * host_s / timed_s, _gpu_idle_s(cost, context))
            timed_s = host_s
        entries["seconds"] *= lost_s / max(timed_s, entries["seconds"].sum(), 1e-9)
        parts.append(entries)
    samples = replace(samples, entries=np.concatenate(parts))
    # Now and then, as when it acts at random, a script steps its environment outside a rollout.
    of_rollouts = _lines_of_rollouts(context)
    samples = samples[~samples.have(lambda one: (one.file, one.line) in of_rollouts)]

    # With no model attached, its arithmetic is in `other` too.
    may_be_model = cost.phase in _MODEL_PHASES or not stream.host.phase("forward").any()
    is_arithmetic = samples.have(lambda one: one.work is Work.MODEL)
    if may_be_model:
        # A method of unknown type that waits is no tensor's, unless there is a GPU to wait for.
        is_blocked = samples.have(lambda one: one.calls is not None and one.calls.startswith("."))
        is_blocked &= (samples.entries["activity"] == WAITING) & (not stream.is_on_device)
        is_arithmetic |= samples.have(lambda one: one.work is Work.TENSORS) & ~is_blocked
    return samples[~is_arithmetic & samples.have(lambda one: one.is_users)]


def _lines_of_rollouts(context: Context) -> set[tuple[str, int]]:
    """Gives the lines that rollouts spend more on than all other streams do."""
    seconds: defaultdict[tuple[str, int], float] = defaultdict(float)
    for stream in context.all_streams if any(one.is_rollout for one in context.all_streams) else ():
        for line in stream.stacks.lines():
            seconds[line.file, line.line] += line.seconds if stream.is_rollout else -line.seconds
    return {line for line, more_s in seconds.items() if more_s > 0}


def _gpu_idle_s(cost: Cost, context: Context) -> float:
    digest = context.digests[cost.stream.name]
    return (
        digest.gpu["idle_s"] / digest.steps * cost.stream.step_count if digest.gpu and digest.steps else 0.0
    )


def _of_largest_line(samples: Samples, cost: Cost) -> np.ndarray:
    """Chooses the largest line's samples. Plain Python spreads over lines, so a function's count as one."""
    keys = {
        stack: (one.file, one.function if one.work is Work.PYTHON else one.line)
        for stack, one in samples.blames.items()
    }
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys.values()))}
    groups = np.array([numbers[keys[stack]] for stack in samples.entries["stack"].tolist()])
    is_chosen = groups == np.bincount(groups, samples.entries["seconds"]).argmax()
    lines = {(line.file, line.line) for line in samples[is_chosen].lines()}
    return samples.have(lambda one: (one.file, one.line) in lines)


def _of_largest_marker(samples: Samples, cost: Cost) -> np.ndarray:
    markers, labels = samples.entries["marker"], cost.stream.record.labels
    is_marked = np.isin(markers, [index for index, label in enumerate(labels) if label.kind == "marker"])
    if not is_marked.any():
        return is_marked
    return markers == np.bincount(markers[is_marked], samples.entries["seconds"][is_marked]).argmax()


def _finding(cost: Cost, samples: Samples) -> Finding:
    stream, line = cost.stream, samples.lines()[0]
    is_marked = _of_largest_marker(samples, cost)
    marker = None
    if 2 * samples[is_marked].seconds > samples.seconds:
        marker = stream.record.labels[samples.entries["marker"][is_marked][0]].name
    between_s = samples.in_rows(~stream.is_step).seconds
    code = "the script's top-level code" if line.function == TOP_LEVEL else f"code in {line.function}"
    what = f"the marker {marker}" if marker else code
    evidence = f"In {stream.name}, {what} takes {_size(cost, samples.seconds, between_s)}"
    claim, subject = Claim(stream, samples.seconds, cost, is_one_line=True), marker or line.function
    advice = line_advice(line)
    sampled = SampledLine(line, line.seconds / samples.seconds)
    # Code outside a function has a name such as <module>.
    title = f"{PurePath(line.file).name}:{line.line}" if subject.startswith("<") and not marker else subject
    return Finding("slow_code", f"{title} is slow", subject, claim, evidence, advice, sampled=sampled)


def line_advice(line: Line) -> str:
    """Says what to do about a slow line, by what it calls and whether it waits."""
    if line.calls in _ADVICE_BY_CALL:
        return _ADVICE_BY_CALL[line.calls]
    if line.waits:
        return _WAITING_ADVICE
    is_python = not line.calls or line.calls.startswith((".", "builtins.")) or "for " in (line.source or "")
    return f"{_COMPUTING_ADVICE} {_LOOP_ADVICE}" if is_python else _COMPUTING_ADVICE


def _size(cost: Cost, seconds: float, between_s: float) -> str:
    if 2 * between_s > seconds:
        count = int((cost.between > 0.1 * cost.between.max()).sum())
        return f"about {duration(seconds)} between steps, in {counted(count, 'pause')}"
    return f"about {duration(seconds / cost.stream.step_count)} a step, in the phase {cost.phase}"


def _from_markers(cost: Cost, context: Context) -> Iterator[Finding]:
    """Finds the largest marker in `other` by its timings alone, for want of samples."""
    stream = cost.stream
    if cost.phase != "other" or not stream.host.phase("forward").any():
        return
    if 2 * samples_in(cost).seconds > cost.seconds.sum():
        return
    others = reduce(
        np.maximum, (stream.host.phases[:, at] for at, name in enumerate(PHASES) if name != "other")
    )
    found = []
    for calls in stream.calls("marker"):
        seconds = stream.per_row(calls)
        # Only where no other phase is long enough to hold it.
        part = replace(cost, seconds=np.where(seconds > others, np.minimum(seconds, cost.seconds), 0))
        if context.matters(part.steady_s + float(part.between.sum()), CODE_SHARE):
            name, size = calls.label.name, _size(part, part.total_s, float(part.between.sum()))
            evidence = f"In {stream.name}, the marker {name} takes {size}"
            claim = Claim(stream, part.total_s, cost)
            found.append(Finding("slow_code", f"{name} is slow", name, claim, evidence, _MARKER_ADVICE))
    # Only the largest, as markers may lie inside each other.
    yield from sorted(found, key=lambda finding: -(finding.claim.seconds or 0.0))[:1]
