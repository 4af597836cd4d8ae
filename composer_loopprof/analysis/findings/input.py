"""Waiting for data: in the steps, and as epochs start."""

from collections.abc import Iterator

import numpy as np

from ...phases import PHASES
from ...text import counted, duration
from ..patterns import LEAST_MEDIAN_S, LEAST_REPEATED_S
from ..streams import Stream
from .base import Context, Finding, Prediction
from .gpu.traced import traced_gpus

# Some wait is normal, and workers cost memory.
INPUT_SHARE = 0.1
# To advise where the number of cores is unknown.
_MOST_WORKERS = 8
_CHEAPER = "decode, resize or tokenize once ahead of training, or keep the data on a faster disk."
_MAY_BE_WORK = (
    " That is a wait for the batch, unless the loader runs transforms on the GPU; only a trace can tell."
)
_DATA = PHASES.index("data")


def input_bound(context: Context) -> Iterator[Finding]:
    """Finds streams whose steps keep waiting for their batch."""
    for data in context.costs("phase"):
        if data.phase != "data" or not context.matters(data.steady_s, INPUT_SHARE):
            continue
        stream, is_on_host = data.stream, not data.stream.is_paced_by_device
        wait, step = float(data.usual.mean()), float(stream.seconds[stream.is_usual].mean())
        uneven, remarks = data.describe_uneven(" for the batch"), ""
        if not is_on_host and not context.digests[stream.name].gpu:
            size = data.describe_uneven(" in data") or f"{duration(wait)} of a {duration(step)} step in data"
            evidence, remarks = f"In {stream.name}, the GPU spends {size}", _MAY_BE_WORK
        elif uneven:
            evidence = f"In {stream.name}, the {'loop' if is_on_host else 'GPU'} waits {uneven}"
        else:
            who = "each step waits" if is_on_host else "in each step the GPU waits"
            evidence = f"In {stream.name}, {who} {duration(wait)} of its {duration(step)} for the batch"
        advice = _input_advice(stream, wait, step - wait)
        title = "Steps wait for data"
        yield Finding.about(data, "input_bound", title, data.total_s, evidence, advice, remarks=remarks)


def wait_that_drains_the_queue(context: Context) -> Iterator[Finding]:
    """Finds a data wait that queued work covers, and after which the GPU runs dry in another phase.

    Without the wait, the host would be further ahead. That holds only if it never waits for the GPU.
    """
    for traced in traced_gpus(context):
        stream, digest = traced.stream, traced.digest
        if not stream or not stream.is_paced_by_device or not traced.detail or traced.sources("host_sync"):
            continue
        wait, step = float(np.median(stream.phases[stream.is_usual, _DATA])), stream.usual_step_s
        is_covered = traced.idle_causes["data"] < 0.1 * wait * digest.steps
        lost = min(wait, traced.unexplained_idle_s / digest.steps)
        if is_covered and context.matters(seconds := lost * stream.step_count, INPUT_SHARE):
            evidence = (
                f"In {stream.name}, each step waits {duration(wait)} for the batch. That uses up the GPU's "
                f"queue, so later in the step the GPU is idle for {duration(lost)}"
            )
            advice = _input_advice(stream, wait, step - wait)
            yield Finding("input_bound", "Steps wait for data", stream, "data", seconds, evidence, advice)


def input_bound_in_trace(context: Context) -> Iterator[Finding]:
    """Finds the same in plain traces. On a GPU, only the wait in which it had no work is lost."""
    trace = context.trace
    if not trace or not trace.steps_s:
        return
    causes = trace.gpu.get("idle_causes") if trace.gpu else None
    lost_s = causes["data"] if causes else trace.data_s
    if lost_s < INPUT_SHARE * trace.steps_s or trace.lacks_many_kernels:
        return
    evidence = f"In the trace, the loader takes {duration(trace.data_s)} of {duration(trace.steps_s)}"
    if causes:
        evidence += f", and leaves the GPU idle for {duration(lost_s)}"
    evidence += f": {lost_s / trace.steps_s:.0%} of the traced steps"
    if "SingleProcess" in trace.loader:
        # One more than would just keep up.
        workers = min(int(trace.data_s / max(trace.steps_s - trace.data_s, 1e-6)) + 2, _MOST_WORKERS)
        advice = f"The loader has num_workers=0. Set num_workers={workers}, or more if the wait stays."
    else:
        advice = (
            f"Give the loader more workers if there are free cores, or make each sample cheaper: {_CHEAPER}"
        )
    yield Finding("input_bound", "Steps wait for data", None, "data", lost_s, evidence, advice)


def epoch_start_stall(context: Context) -> Iterator[Finding]:
    """Finds streams whose epochs wait for their first batch. The first epoch's wait is start-up."""
    for cost in context.costs("epoch_start"):
        stream, firsts = cost.stream, np.flatnonzero(cost.stream.is_first)
        waits, later = cost.seconds[firsts], cost.seconds[np.setdiff1d(firsts, stream.attempts_first_steps)]
        if not len(later):
            continue
        wait = float(np.quantile(later, 0.5, method="lower"))
        least = LEAST_REPEATED_S if len(later) < 4 else 3 * LEAST_MEDIAN_S
        if wait >= least and context.matters(min(wait * len(waits), waits.sum())):
            long = waits[waits >= least]
            evidence = (
                f"In {stream.name}, {len(long):,} of {len(waits):,} epochs wait an extra "
                f"{duration(long.mean())} for data as they start"
            )
            title, advice = "Each epoch waits for its first batch", _epoch_start_advice(stream)
            # `steady_s` lacks the waits of traced steps, and the first epoch's stays after any fix.
            fixed_s = (stream.steady_s - cost.total_s) / stream.step_count
            prediction = Prediction(fixed_s + float(later.sum()) / stream.step_count, fixed_s)
            yield Finding.about(
                cost, "epoch_start_stall", title, waits.sum(), evidence, advice, prediction=prediction
            )


def _input_advice(stream: Stream, wait_s: float, rest_s: float) -> str:
    """Says how to feed the loop faster. `wait_s` and `rest_s` make up a mean step."""
    text = _loader_advice(stream, wait_s, rest_s)
    if stream.loader.get("transforms"):
        text += " The DataSpec's transforms count too, and workers do not run them: move them to the dataset."
    if stream.loader.get("dispatched"):
        text += " Rank 0 reads for all ranks: try accelerator_config={'dispatch_batches': False}."
    return text


def _loader_advice(stream: Stream, wait_s: float, rest_s: float) -> str:
    workers, cores = stream.loader.get("num_workers"), stream.cores
    if workers is None:
        return f"Load batches in background workers, or make each one cheaper: {_CHEAPER}"
    # Workers are busy for the whole step; without them, loading takes just the wait.
    loading_s = workers * (wait_s + rest_s) if workers else wait_s
    needed, spare = int(loading_s / max(rest_s, 1e-6)) + 1, cores - 1
    facts = f"The loader has num_workers={workers}, and this rank has {counted(cores, 'core')}."
    if workers >= spare:
        return f"{facts} More workers help only if they wait for I/O. Make each sample cheaper: {_CHEAPER}"
    text = f"{facts} Set num_workers={min(needed, spare)}"
    text += "." if stream.loader.get("persistent_workers") else " and persistent_workers=True."
    if needed > spare:
        text += f" That alone will not keep up, so also make each sample cheaper: {_CHEAPER}"
    return text


def _epoch_start_advice(stream: Stream) -> str:
    if stream.restarts_workers:
        workers = stream.loader["num_workers"]
        return (
            f"The loader starts its workers (num_workers={workers}) anew for each epoch. "
            "Set persistent_workers=True."
        )
    return (
        "Do what the dataset or sampler does before its first batch (listing files, shuffling, filling a "
        "buffer) only once, or make epochs longer."
    )
