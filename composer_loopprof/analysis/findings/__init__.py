"""The list of rules. To add a finding, write its rule in a file of its subject and list it here."""

from collections.abc import Callable, Iterator

from .base import Context, Finding
from .callbacks import slow_callback
from .code import slow_code
from .cpu import cpu_limited, cpu_shared
from .debug_modes import debug_mode, gradients_in_evaluation
from .device import allocator_retries, throttled_clock
from .gpu.busy import exposed_communication, full_precision, slow_copies
from .gpu.idle import gpu_idle, host_sync
from .input import epoch_start_stall, input_bound, input_bound_in_trace, wait_that_drains_the_queue
from .job import lost_work, slow_start
from .late_ranks import late_at_collectives
from .memory import memory_growth
from .merging import one_per_cause
from .operators import small_operators
from .padding import padding
from .pauses import gc_pauses, slow_checkpoint, slow_eval
from .places import with_place
from .prediction import with_prediction
from .recompiles import recompiles
from .slowdown import growing_pauses, slowdown
from .stalls import stalls
from .stragglers import straggler

# The most specific come first: where two explain the same time, the earlier one gets it.
RULES: list[Callable[[Context], Iterator[Finding]]] = [
    recompiles,
    debug_mode,
    cpu_limited,
    gc_pauses,
    slow_checkpoint,
    epoch_start_stall,
    allocator_retries,
    throttled_clock,
    slowdown,
    growing_pauses,
    stalls,
    input_bound,
    wait_that_drains_the_queue,
    input_bound_in_trace,
    slow_callback,
    small_operators,
    slow_code,
    straggler,
    late_at_collectives,
    padding,
    slow_eval,
    host_sync,
    gpu_idle,
    slow_copies,
    exposed_communication,
    full_precision,
    cpu_shared,
    gradients_in_evaluation,
    memory_growth,
    slow_start,
    lost_work,
]

# All that can be found on an accelerator that we cannot time. The other kinds rest on the phases' times.
_WITHOUT_PHASE_TIMES = {"debug_mode", "memory_growth", "recompiles", "padding", "slow_start", "lost_work"}


def find(context: Context) -> list[Finding]:
    """Runs the rules, and gives one finding for each cause, largest first."""
    candidates: list[Finding] = []
    is_untimed = any("untimed_device" in stream.record.header.machine for stream in context.streams)
    for rule in RULES:
        if new := [one for one in rule(context) if not is_untimed or one.kind in _WITHOUT_PHASE_TIMES]:
            candidates += new
            context.found = one_per_cause(candidates, context)
    found = [with_prediction(with_place(finding, context), context) for finding in context.found]
    return sorted(found, key=lambda finding: -finding.seconds)
