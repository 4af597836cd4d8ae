"""Debugging aids that were left on, and gradients that nothing uses."""

import math
import re
from collections.abc import Iterator

import numpy as np

from ...text import duration
from ..report import Fix
from ..streams import Stream
from .base import LEAST_S, Claim, Context, Finding
from .gpu.untraced import idle_time_at_stake

TITLE = "A debug mode is on"
# What each mode of record/collectors/modes.py does to a step, and how to turn it off.
MODES = {
    "anomaly detection": (
        "Autograd's anomaly detection is on. It records a Python stack for each operator, and searches each "
        "gradient for NaN",
        "Remove torch.autograd.set_detect_anomaly(True) or detect_anomaly().",
    ),
    "CUDA_LAUNCH_BLOCKING": (
        "CUDA_LAUNCH_BLOCKING=1 is set, so the host waits for each kernel before it launches the next",
        "Unset CUDA_LAUNCH_BLOCKING.",
    ),
    "TORCH_DISTRIBUTED_DEBUG": (
        "TORCH_DISTRIBUTED_DEBUG=DETAIL is set, so the ranks meet and compare shapes before each collective",
        "Unset TORCH_DISTRIBUTED_DEBUG.",
    ),
    "tracemalloc": (
        "tracemalloc is on. It records a stack for each allocation of Python's",
        "Remove tracemalloc.start(), and unset PYTHONTRACEMALLOC.",
    ),
    "Python tracer": (
        "A debugger or a coverage tool traces the loop's Python code, line by line",
        "Run without the debugger or coverage, and look for sys.settrace.",
    ),
    "Python profiler": (
        "A profiler such as cProfile records each Python call of the loop",
        "Run without it, and look for sys.setprofile.",
    ),
}
_IN_LIGHTNING = {
    "anomaly detection": "Leave out Trainer(detect_anomaly=True). ",
    "Python profiler": "Leave out Trainer(profiler='advanced'). ",
}
GRADIENTS_ADVICE = (
    "Evaluate under torch.no_grad() or torch.inference_mode(). model.eval() alone keeps the graph."
)
_EVALUATES = re.compile(r"(?<![a-z])(eval|val|test|predict|infer)")
_LEAST_NODES = 3


def debug_mode(context: Context) -> Iterator[Finding]:
    """Finds modes that were still on in the last step that was looked at. They get a GPU's idle time."""
    for stream in sorted(context.streams, key=lambda stream: -stream.steady_s)[:1]:
        for mode, (evidence, advice) in MODES.items():
            stacks_s = _recording_stacks_s(stream) if mode == "anomaly detection" else 0.0
            if stacks_s < LEAST_S and not (_is_on(stream, mode) and _applies(stream, mode)):
                continue
            claim, idle = idle_time_at_stake(stream, context)
            if stacks_s >= LEAST_S:
                evidence += f". Recording the stacks takes {duration(stacks_s / stream.step_count)} a step"
                claim = claim or Claim(stream, stacks_s, within_s=math.inf, least_s=0.0, saves=None)
            elif not claim:
                evidence += ". That slows every step, but one run cannot tell by how much"
            if stream.trainer == "lightning":
                advice = _IN_LIGHTNING.get(mode, "") + advice
            claim, fix = claim or Claim(stream, None), Fix(id="turn_off", value=mode)
            yield Finding("debug_mode", TITLE, mode, claim, evidence + idle, advice, fix=fix)


def gradients_in_evaluation(context: Context) -> Iterator[Finding]:
    """Finds evaluations that build autograd's graph, and never run a backward pass."""
    for stream in context.streams:
        nodes = graph_nodes(stream)
        if not stream.trains and _EVALUATES.search(stream.name.lower()) and nodes >= _LEAST_NODES:
            evidence = (
                f"In {stream.name}, autograd records {nodes:,} operators a step for a backward pass that "
                "never comes. That keeps their activations, so it costs memory and a little time"
            )
            title, subject = "Evaluation records gradients", "gradients in evaluation"
            yield Finding("debug_mode", title, subject, Claim(stream, None), evidence, GRADIENTS_ADVICE)


def graph_nodes(stream: Stream) -> int:
    """Gives the operators that autograd records in a typical step, or 0 if that is not known."""
    rows, nodes = _looked_at(stream), stream.quantity("graph_nodes")
    return 0 if nodes is None else int(np.quantile(nodes[rows], 0.5, method="lower"))


def _recording_stacks_s(stream: Stream) -> float:
    """Gives the time that anomaly detection was seen to take. A `with` block is over by the step's end."""
    samples = stream.stacks.in_rows(stream.is_usual)
    stacks = [
        stack
        for stack in samples.blames
        if any(
            one.package == "torch" and one.function == "format_stack" for one in stream.record.stacks[stack]
        )
    ]
    return samples[np.isin(samples.entries["stack"], stacks)].seconds


def _looked_at(stream: Stream) -> np.ndarray:
    return stream.rows_with("graph_nodes")


def _is_on(stream: Stream, mode: str) -> bool:
    seen, rows = stream.quantity(mode), _looked_at(stream)
    return seen is not None and len(rows) > 0 and bool(seen[rows[-1]])


def _applies(stream: Stream, mode: str) -> bool:
    header = stream.record.header
    if mode == "CUDA_LAUNCH_BLOCKING":
        return bool(header.machine.get("gpu")) or stream.device is not None
    return mode != "TORCH_DISTRIBUTED_DEBUG" or header.world_size > 1
