"""A rule claims time, the ledger settles overlap, a gain is predicted, and words come last.

To add a finding, write its rule in a file of its subject and list it here.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from ..report import FindingRow
from .base import Context, Finding, Prediction
from .callbacks import slow_callback
from .code import slow_code
from .cpu import cpu_limited, cpu_shared
from .cpu_arithmetic import half_type_on_cpu, unfused_optimizer_on_cpu
from .debug_modes import debug_mode, gradients_in_evaluation
from .device import allocator_retries, throttled_clock
from .generation import fitted_to_generation, missing_cache
from .gpu.autotuning import autotuning
from .gpu.busy import exposed_communication, slow_copies
from .gpu.idle import CUDA_GRAPHS, gpu_idle, host_sync
from .gpu.precision import full_precision
from .gpu.recomputation import recomputation
from .gpu.shapes import memory_layout, unaligned_shapes
from .gpu.slow_kernel import slow_kernel
from .gpu.unfused import unfused_attention, unfused_operators, unfused_optimizer
from .gpu.untraced import gpu_waits_for_host
from .gpu.waits import emptied_cache, many_syncs
from .graph_breaks import graph_breaks
from .hang import hang
from .input import epoch_start_stall, input_bound, input_bound_in_trace, wait_that_drains_the_queue
from .job import lost_work, slow_start
from .late_ranks import late_at_collectives
from .ledger import Entry, settle
from .memory import memory_growth
from .operators import small_operators
from .out_of_memory import out_of_memory
from .padding import padding
from .pauses import gc_pauses, slow_checkpoint, slow_eval
from .places import line_of
from .prediction import predict
from .recompiles import recompiles
from .slowdown import growing_pauses, slowdown
from .stalls import stalls
from .stragglers import straggler
from .wording import finding_row

# Where two explain the same time, the earlier one gets it.
RULES: list[Callable[[Context], Iterator[Finding]]] = [
    # These claim no time. They come first, so that no other rule advises a larger batch beside them.
    out_of_memory,
    memory_growth,
    # Causes that show in several parts of a step.
    recompiles,
    autotuning,
    cpu_limited,
    straggler,
    late_at_collectives,
    exposed_communication,
    allocator_retries,
    throttled_clock,
    # One part, with the most specific first.
    gc_pauses,
    slow_checkpoint,
    epoch_start_stall,
    slowdown,
    growing_pauses,
    stalls,
    slow_copies,
    input_bound,
    wait_that_drains_the_queue,
    input_bound_in_trace,
    emptied_cache,
    slow_callback,
    small_operators,
    slow_code,
    # What those leave.
    unfused_optimizer_on_cpu,
    padding,
    missing_cache,
    slow_eval,
    half_type_on_cpu,
    # The causes of a GPU's idle time.
    debug_mode,
    many_syncs,
    host_sync,
    # A busy GPU's calls, with the most specific change first. They come after the causes of idle time,
    # which fewer launches do not remove, and before "launch less".
    unfused_attention,
    unaligned_shapes,
    recomputation,
    unfused_optimizer,
    full_precision,
    memory_layout,
    unfused_operators,
    slow_kernel,
    graph_breaks,
    gpu_idle,
    gpu_waits_for_host,
    cpu_shared,
    # No time in the steps.
    gradients_in_evaluation,
    hang,
    slow_start,
    lost_work,
]
# All that holds on an accelerator that we cannot time. The other rules rest on the phases' times.
_WITHOUT_PHASE_TIMES = {
    *(recompiles, graph_breaks, debug_mode, gradients_in_evaluation),
    *(padding, out_of_memory, memory_growth, hang, slow_start, lost_work),
}


def find(context: Context) -> list[tuple[Finding, FindingRow]]:
    """Gives one finding for each cause, with its row. What ends the job leads, then the largest gain."""
    is_untimed = any("untimed_device" in stream.record.header.machine for stream in context.streams)
    for rule in RULES:
        if not is_untimed or rule in _WITHOUT_PHASE_TIMES:
            found = filter(None, map(fitted_to_generation, rule(context)))
            context.found += [one if one.where else _with_line(one) for one in found]
    predicted = [(entry, predict(entry, context)) for entry in settle(context.found)]
    gains = {entry: _gain_s(entry, prediction, context) for entry, prediction in predicted}
    predicted.sort(key=lambda pair: -math.inf if pair[0].finding.is_fatal else -_own_gain_s(pair[0], gains))
    return [(entry.finding, finding_row(entry, prediction, context)) for entry, prediction in predicted]


def _with_line(finding: Finding) -> Finding:
    return replace(finding, sampled=line_of(finding.claim))


def _gain_s(entry: Entry, prediction: Prediction | None, context: Context) -> float:
    """Gives what a fix saves over the whole run. Without a prediction, that is all that is at stake."""
    if prediction and (stream := entry.finding.stream):
        return prediction.gain_s * stream.step_count
    return prediction.gain_s * context.trace.steps if prediction and context.trace else entry.seconds


def _own_gain_s(entry: Entry, gains: dict[Entry, float]) -> float:
    """Counts "Launch less" only for what it adds to a named change that removes launches too."""
    if entry.finding.fix != CUDA_GRAPHS:
        return gains[entry]
    alike = (one for one in gains if one.finding.stream is entry.finding.stream)
    return gains[entry] - max((gains[one] for one in alike if one.finding.claim.spares_launches), default=0)
