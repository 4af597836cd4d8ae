"""The rules. Each gives a finding or None; docs/findings.md has their thresholds and the reasons.

`run_s` is what all streams took, without start-up and without the profiler.
"""

import numpy as np

from ..store.schema import BETWEEN_STEPS, COUNTERS, TRACED
from ..words import counted, duration
from . import advice
from .costs import Cost, rare_share
from .finding import (
    ENOUGH_S,
    LEAST_MEDIAN_S,
    LEAST_REPEATED_S,
    LEAST_SINGLE_S,
    LONG_RUN_S,
    Finding,
    matters,
)
from .patterns import Spikes, is_gradual, levels_of, period_of, trend_score
from .slowest import Causes
from .streams import Stream

INPUT_SHARE = CHECKPOINT_SHARE = 0.1
EVALUATION_SHARE = IDLE_SHARE = GROWTH = 0.3
LEAST_CHECKPOINTS_S = 0.4
LEAST_GROWTH_GB = 0.1
LEAST_TREND = 3.5
# torch.profiler sets up buffers in its first cycles, and later ones use them again.
CYCLES_THAT_ALLOCATE = 2


def input_bound(data: Cost, spikes: Spikes | None, run_s: float) -> Finding | None:
    stream = data.stream
    if not matters(_steady_s(data, spikes), run_s, INPUT_SHARE):
        return None
    wait, step = float(data.usual.mean()), float(stream.seconds[stream.is_usual].mean())
    if uneven := _uneven(data):
        steps, long, short = uneven
        who = "the loop" if stream.paced is stream.phases else "the GPU"
        evidence = f"In {stream.name}, {who} waits {long} for the batch in {steps}, and {short} in the others"
    else:
        who = "each step waits" if stream.paced is stream.phases else "in each step the GPU waits"
        evidence = f"In {stream.name}, {who} {duration(wait)} of its {duration(step)} for the batch"
    return _about(data, "input_bound", data.total_s, evidence, advice.for_input(stream, wait, step - wait))


def slow_callback(callback: Cost, spikes: Spikes | None, run_s: float) -> Finding | None:
    if not matters(_steady_s(callback, spikes) + _repeated_s(callback.between), run_s):
        return None
    stream, seconds = callback.stream, callback.total_s
    if callback.between.sum() > seconds / 2:
        size = f"up to {duration(callback.between.max())} at a time, between steps"
    elif uneven := _uneven(callback):
        steps, long, short = uneven
        size = f"{long} in {steps}, and {short} in the others"
    else:
        size = f"{duration(callback.usual.mean())} a step"
    evidence = f"In {stream.name}, {callback.label} takes {size}"
    return _about(callback, "slow_callback", seconds, evidence, advice.CALLBACK)


def _uneven(cost: Cost) -> tuple[str, str, str] | None:
    """In words: how many steps take long, their mean and the others'. None if one mean describes all."""
    if cost.median_s >= 0.75 * cost.usual.mean():
        return None
    is_long = cost.usual > cost.usual.mean()
    steps = f"{is_long.sum():,} of {counted(len(is_long), 'step')} compared"
    return steps, duration(cost.usual[is_long].mean()), duration(cost.usual[~is_long].mean())


def _steady_s(cost: Cost, spikes: Spikes | None) -> float:
    """Its time in steps without the rare spikes, or 0 if a busy machine could account for it."""
    rare = rare_share(cost.stream, cost.phase)
    high = cost.quantile(1 - rare)
    seconds = cost.stream.in_steps_s(np.minimum(cost.seconds, high))
    is_real = (
        cost.quantile(0.5 if len(cost.usual) >= 30 else 0.25) >= LEAST_MEDIAN_S
        or high >= LEAST_REPEATED_S
        or seconds >= ENOUGH_S
        or (spikes is not None and not _are_rare(cost, spikes))
    )
    return seconds if is_real else 0.0


def _repeated_s(times: np.ndarray) -> float:
    """Their sum, if three are long or one is very long."""
    is_real = (times >= LEAST_REPEATED_S).sum() >= 3 or times.max(initial=0) >= LEAST_SINGLE_S
    return float(times.sum()) if is_real or times.sum() >= ENOUGH_S else 0.0


def _are_rare(cost: Cost, spikes: Spikes) -> bool:
    share = 1 / spikes.period if spikes.period else len(spikes.rows) / cost.stream.step_count
    return len(spikes.rows) < 3 or share < rare_share(cost.stream, cost.phase)


def stalls(cost: Cost, spikes: Spikes | None, run_s: float) -> Finding | None:
    if spikes is None or not matters(seconds := float(spikes.extra.sum()), run_s):
        return None
    has_own_rule = cost.phase == "data" or cost.event is not None
    if not _are_rare(cost, spikes) and (has_own_rule or 4 * len(spikes.rows) > cost.stream.step_count):
        return None
    stream, count = cost.stream, len(spikes.rows)
    cause = Causes(stream).of(spikes.rows)
    if not cause.startswith(cost.name):  # another part was slower still in the same steps
        cause = cost.label
    steps = ", ".join(map(str, stream.numbers[spikes.rows[:4]])) + ", ..." * (count > 4)
    when = (
        f"every {spikes.period} steps ({steps})" if spikes.period else f"at step{'s' * (count > 1)} {steps}"
    )
    evidence = (
        f"In {stream.name}, {cause} stalls {when}, for {duration(np.median(spikes.extra))} where a step "
        f"takes {duration(stream.usual_step_s)}: {counted(count, 'stall')}"
    )
    remedy = advice.for_stalls(cost.phase, spikes.period, "(marker " in cause)
    return Finding(
        "stalls", stream.name, cause, seconds, evidence, remedy, phase=cost.phase, rows=spikes.rows
    )


def slowdown(cost: Cost, run_s: float) -> Finding | None:
    stream = cost.stream
    if len(cost.usual) < 15:
        return None
    own, rest = levels_of(cost.usual, 5), levels_of(stream.seconds[stream.is_usual] - cost.usual, 5)
    growth = own[-1] - own[0]
    if growth < GROWTH * own[0] or (growth < LEAST_MEDIAN_S and growth * stream.step_count < 2 * ENOUGH_S):
        return None
    if trend_score(cost.usual) < LEAST_TREND:
        return None
    # Other work on the machine slows every part, and comes all at once.
    factor, others_factor = own[-1] / max(own[0], 1e-9), rest[-1] / max(rest[0], 1e-9)
    if is_gradual(own):
        is_real = factor >= 1.5 * others_factor or run_s >= LONG_RUN_S
    else:
        is_lasting = own[-2] >= own[0] + growth / 2
        is_real = is_lasting and (factor >= 5 * max(1, others_factor) or run_s >= LONG_RUN_S)
    if not is_real:
        return None
    seconds, first, last = _growth(cost)
    if not matters(seconds, run_s):
        return None
    evidence = (
        f"In {stream.name}, {cost.label} grows from {duration(first)} to {duration(last)} a step over "
        f"{counted(stream.step_count, 'step')}"
    )
    remedy = advice.for_slowdown(cost.phase)
    return Finding("slowdown", stream.name, cost.phase, seconds, evidence, remedy, phase=cost.phase)


def _growth(cost: Cost) -> tuple[float, float, float]:
    """The seconds over the level at the very first step, that level, and the last one."""
    stream = cost.stream
    numbers = np.flatnonzero(stream.is_usual[stream.is_step])
    places, levels = levels_of(numbers, 5), levels_of(cost.usual, 5)
    slope = max(0.0, (levels[1] - levels[0]) / (places[1] - places[0]))
    first = max(0.0, levels[0] - slope * places[0])
    parts = min(len(numbers) // 3, 50)
    places, levels = levels_of(numbers, parts, 0.5), levels_of(cost.usual, parts, 0.5)
    curve = np.interp(np.arange(stream.step_count), [0, *places], [first, *levels])
    measured = (cost.seconds[stream.is_step] - first).clip(0).sum(dtype=np.float64)
    return float(min((curve - first).sum(), measured)), first, levels[-1]


def epoch_start_stall(waits: np.ndarray, stream: Stream, run_s: float) -> Finding | None:
    """`waits` has the extra wait of each pass."""
    later = waits[~np.isin(np.flatnonzero(stream.is_first), stream.attempts_first_steps)]
    if not len(later):
        return None
    wait, seconds = float(np.quantile(later, 0.5, method="lower")), float(waits.sum())
    least = LEAST_REPEATED_S if len(later) < 4 else 3 * LEAST_MEDIAN_S
    if wait < least or not matters(min(wait * len(waits), seconds), run_s):
        return None
    long = waits[waits >= least]
    evidence = (
        f"In {stream.name}, {len(long):,} of {len(waits):,} epochs wait an extra "
        f"{duration(long.mean())} for data as they start"
    )
    remedy = advice.for_epoch_start(stream)
    return Finding("epoch_start_stall", stream.name, "data", seconds, evidence, remedy, phase="data")


def slow_checkpoint(checkpoint: Cost, run_s: float) -> Finding | None:
    stream, times = checkpoint.stream, checkpoint.seconds.astype(np.float64)
    saves = times[times >= max(LEAST_MEDIAN_S, times.max() / 100)]
    if len(saves) > 1:  # the first also imports and inspects things
        saves[0] = min(saves[0], saves[1:].max())
    seconds = float(saves.sum())
    if seconds < LEAST_CHECKPOINTS_S or not matters(seconds, run_s, CHECKPOINT_SHARE):
        return None
    evidence = (
        f"Training stands still for {duration(saves.mean())} at each checkpoint, "
        f"{counted(len(saves), 'time')} in {counted(stream.step_count, 'step')}"
    )
    return _about(checkpoint, "slow_checkpoint", seconds, evidence, advice.CHECKPOINT)


def slow_eval(stream: Stream, training: Stream, explained_s: float, run_s: float) -> Finding | None:
    # What comes after training's last row is a call of its own, which held nothing up.
    is_inside = stream.positions < training.positions[-1]
    steps, passes = int((stream.is_step & is_inside).sum()), int((stream.is_first & is_inside).sum())
    seconds = min(stream.steady_s * steps / stream.step_count, stream.without_profiler[is_inside].sum())
    is_real = np.quantile(stream.seconds[stream.is_usual], 0.25) >= 2 * LEAST_MEDIAN_S or seconds >= ENOUGH_S
    if not is_real or not matters(seconds, run_s, EVALUATION_SHARE) or seconds <= 2 * explained_s:
        return None
    evidence = (
        f"Training stands still for {stream.name} {counted(passes, 'time')}, for {counted(steps, 'step')} "
        f"of {duration(stream.usual_step_s)} in all"
    )
    if explained_s:
        evidence += ", less what other findings explain"
    unexplained_s = float(seconds - explained_s)
    return Finding("slow_eval", stream.name, stream.name, unexplained_s, evidence, advice.EVALUATION)


def gc_pauses(collecting: np.ndarray, stream: Stream, run_s: float) -> Finding | None:
    """`collecting` holds each row's seconds of garbage collection."""
    rows = np.flatnonzero((collecting >= LEAST_MEDIAN_S) & ~stream.is_start_up)
    pauses = collecting[rows]
    # One full collection comes to any job that has just imported torch.
    repeated = float(pauses.sum() - pauses.max(initial=0))
    if len(rows) < 3 or not (stream.is_usual | ~stream.is_step)[rows].any() or not matters(repeated, run_s):
        return None
    period, seconds = period_of(stream.numbers[rows]), float(collecting[~stream.is_start_up].sum())
    evidence = (
        f"In {stream.name}, Python's garbage collector stops the loop {len(rows):,} times"
        f"{f', every {period} steps' if period else ''}, for up to {duration(pauses.max())}"
    )
    return Finding("gc_pauses", stream.name, "garbage collection", seconds, evidence, advice.COLLECTION)


def memory_growth(streams: list[Stream]) -> Finding | None:
    """In the newest attempt. It costs no time until the job runs out."""
    record = streams[0].record
    first_row = record.attempt_starts[-1]
    is_usual = np.zeros(len(record.rows), bool)
    for stream in streams:
        is_usual[stream.positions] = ~stream.is_start_up & ~stream.is_traced
    flags = record.rows["flags"][first_row:]
    steps = np.flatnonzero(flags & BETWEEN_STEPS == 0)
    is_traced = (flags[steps] & TRACED != 0).astype(int)
    first_cycles = first_row + steps[np.diff(is_traced, prepend=0) > 0][:CYCLES_THAT_ALLOCATE]
    starts = np.maximum.accumulate(record.rows["start"][first_row:])
    for name, counter, remedy in (
        ("GPU memory", ("memory/cuda", "allocated_gb"), advice.DEVICE_MEMORY),
        ("process memory", ("memory/process", "rss_gb"), advice.HOST_MEMORY),
    ):
        samples = record.samples[record.samples["counter"] == COUNTERS.index(counter)]
        rows = np.searchsorted(starts, samples["time"]) - 1
        samples, rows = samples[rows >= 0], first_row + rows[rows >= 0]
        samples, rows = samples[is_usual[rows]], rows[is_usual[rows]]
        if len(samples) < 4:
            continue
        by_cycles = np.where(np.diff(np.searchsorted(first_cycles, rows)) > 0, np.diff(samples["value"]), 0)
        levels = levels_of(samples["value"] - np.r_[0, by_cycles.clip(0).cumsum()], 4)
        if is_gradual(levels) and levels[-1] - levels[0] >= max(LEAST_GROWTH_GB, 0.1 * levels[0]):
            times = levels_of(samples["time"], 4)
            evidence = (
                f"The {name} keeps growing: from {levels[0]:.2f} GB to {levels[-1]:.2f} GB in "
                f"{duration(times[-1] - times[0])}. That costs no time until it runs out"
            )
            return Finding("memory_growth", streams[0].name, name, 0.0, evidence, remedy)
    return None


def gpu_idle_in_trace(gpu: dict[str, float]) -> Finding | None:
    idle, whole = gpu["idle_s"], gpu["busy_s"] + gpu["copy_s"] + gpu["idle_s"]
    if idle <= IDLE_SHARE * whole:
        return None
    evidence = (
        f"The GPU is idle for {idle / whole:.0%} of the trace, and its kernels take "
        f"{duration(gpu['kernel_s'] / gpu['kernels'])} on average. Tracing itself slows the host"
    )
    return Finding("gpu_idle", None, "gpu", idle, evidence, advice.IDLE_GPU)


def gpu_idle(stream: Stream, busy_s: float, explained_s: float, run_s: float) -> Finding | None:
    """`busy_s` is the GPU's work in a traced step. Tracing slows the host, so the step is an untraced one."""
    step = stream.usual_step_s
    mean = stream.in_steps_s(stream.without_profiler) / stream.step_count
    idle = min(step - busy_s, mean - busy_s - explained_s / stream.step_count)
    seconds = idle * stream.step_count
    if idle < IDLE_SHARE * step or not matters(seconds, run_s):
        return None
    evidence = (
        f"In {stream.name}, the GPU works for {duration(busy_s)} of a {duration(step)} step, and no other "
        f"finding explains {duration(idle)} of the rest"
    )
    return Finding("gpu_idle", stream.name, "gpu", seconds, evidence, advice.IDLE_GPU)


def _about(cost: Cost, kind: str, seconds: float, evidence: str, remedy: str) -> Finding:
    return Finding(kind, cost.stream.name, cost.name, seconds, evidence, remedy, phase=cost.phase)
