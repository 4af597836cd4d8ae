"""Waiting for data: in the steps, and as epochs start."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...text import counted, duration
from ..cpu import CpuUse
from ..patterns import LEAST_MEDIAN_S, LEAST_REPEATED_S
from ..report import Fix
from ..samples import Line
from ..streams import Stream
from .base import Claim, Context, Finding
from .gpu.traced import traced_gpus
from .places import line_of

# Some wait is normal, and workers cost memory.
INPUT_SHARE = 0.1
# To advise where the number of cores is unknown, or no limit.
_MOST_WORKERS = 8
_CHEAPER = "decode, resize or tokenize once ahead of training."
# No file is read or decoded in so short a time: it goes to the call for each row, and to stacking the rows.
_BARE_ROW_S = 80e-6
_TORCHS_LOADING = re.compile(r"torch\..*(Dataset|Subset|Loader|Sampler|Fetcher|collate)")
_WHOLE_BATCHES = (
    "The loader fetches its rows one by one, at about {} each. Fetch a whole batch at once: give it "
    "sampler=BatchSampler(sampler, size, drop_last=False) and batch_size=None, so that the dataset is "
    "indexed with a list, or give the dataset a __getitems__ method."
)
# A line that has this much of the data wait is a better first cure than more workers.
_MOST = 0.5
_TITLE = "Steps wait for data"
_START_WITH_THE_LINE = "Start with that line: make it cheaper, or do its work once ahead of training."
_WAITING_FOR_INPUT = (
    "That line waits and hardly computes, so more workers or threads than cores help, as does a local copy "
    "of the data."
)
_MAY_BE_WORK = (
    "That is a wait for the batch, unless the loader runs transforms on the GPU; only a trace can tell."
)


def input_bound(context: Context) -> Iterator[Finding]:
    """Finds streams whose steps keep waiting for their batch."""
    for data in context.costs("phase"):
        if data.phase != "data" or not context.matters(data.steady_s, INPUT_SHARE):
            continue
        stream, is_on_host = data.stream, not data.stream.is_on_device
        wait, step = float(data.usual.mean()), float(stream.times.seconds[stream.is_usual].mean())
        uneven, remarks = data.describe_uneven(" for the batch"), ""
        if not is_on_host and not context.digests[stream.name].gpu:
            size = data.describe_uneven(" in data") or f"{duration(wait)} a step in data"
            evidence, remarks = f"In {stream.name}, the GPU spends {size}", _MAY_BE_WORK
        elif uneven:
            evidence = f"In {stream.name}, the {'loop' if is_on_host else 'GPU'} waits {uneven}"
        else:
            who = "the loop" if is_on_host else "the GPU"
            evidence = f"In {stream.name}, {who} waits {duration(wait)} a step for the batch"
        claim = Claim(stream, data.total_s, data, rows=stream.is_usual)
        sampled = line_of(claim)
        line = sampled.line if sampled else None
        advice, fix = _input_advice(context, stream, wait, step - wait, line)
        if line and line.waits and (line.in_worker or line.is_users):
            advice += f" {_WAITING_FOR_INPUT}"
        elif sampled and _is_in_users_dataset(sampled.line) and (sampled.share or 0) >= _MOST:
            advice = f"{_START_WITH_THE_LINE} {advice}"
        yield Finding("input_bound", _TITLE, "data", claim, evidence, advice, remarks, fix, sampled)


def wait_that_drains_the_queue(context: Context) -> Iterator[Finding]:
    """Finds a data wait that queued work covers, and after which the GPU runs dry in another phase.

    Without the wait, the host would be further ahead. That holds only if it never waits for the GPU.
    """
    for traced in traced_gpus(context):
        stream, digest = traced.stream, traced.digest
        if not stream or not stream.is_on_device or traced.sources("host_sync"):
            continue
        wait, step = float(np.median(stream.host.phase("data")[stream.is_usual])), stream.median_step_s
        is_covered = traced.idle_causes["data"] < 0.1 * wait * digest.steps
        lost = min(wait, traced.idle_s / digest.steps)
        if is_covered and context.matters(lost * stream.step_count, INPUT_SHARE):
            evidence = (
                f"In {stream.name}, the loop waits {duration(wait)} a step for the batch. That uses up the "
                f"GPU's queue, so later in the step the GPU is idle for {duration(lost)}"
            )
            advice, fix = _input_advice(context, stream, wait, step - wait)
            claim = replace(traced.idle_claim(lost * digest.steps, 0.0), least_s=context.least_s(INPUT_SHARE))
            yield Finding("input_bound", _TITLE, "data", claim, evidence, advice, fix=fix)


def input_bound_in_trace(context: Context) -> Iterator[Finding]:
    """Finds the same in plain traces. On a GPU, only the wait in which it had no work is lost."""
    trace = context.trace
    if not trace or not (whole_s := trace.steps_s or trace.loop_s):
        return
    causes = trace.gpu["idle_causes"] if trace.gpu else None
    lost_s = causes["data"] if causes else trace.data_s
    if lost_s < INPUT_SHARE * whole_s or trace.lacks_many_kernels:
        return
    evidence = f"In the trace, the loader takes {duration(trace.data_s)} of {duration(whole_s)}"
    if causes:
        evidence += f", and leaves the GPU idle for {duration(lost_s)}"
    fix = None
    if "SingleProcess" in trace.loader:
        # One more than would just keep up.
        workers = min(int(trace.data_s / max(whole_s - trace.data_s, 1e-6)) + 2, _MOST_WORKERS)
        advice = f"The loader has num_workers=0. Set num_workers={workers}, or more if the wait stays."
        fix = Fix(id="num_workers", value=workers)
    else:
        advice = (
            f"Give the loader more workers if there are free cores, or make each sample cheaper: {_CHEAPER}"
        )
    traced = next(traced_gpus(context), None)  # its share is of the same whole as those of the GPU's findings
    claim = Claim(None, lost_s, within_s=math.inf, whole_s=traced.whole_s if traced else whole_s)
    yield Finding("input_bound", _TITLE, "data", claim, evidence, advice, fix=fix)


def epoch_start_stall(context: Context) -> Iterator[Finding]:
    """Finds streams whose epochs wait for their first batch. The first epoch's wait is start-up."""
    for cost in context.costs("epoch_start"):
        stream, firsts = cost.stream, np.flatnonzero(cost.stream.is_first)
        waits, later = cost.seconds[firsts], cost.seconds[np.setdiff1d(firsts, stream.attempts_first_steps)]
        if not len(later):
            continue
        wait = float(np.quantile(later, 0.5, method="lower"))
        # Among few epochs, a short wait may be a busy machine's.
        least = LEAST_REPEATED_S if len(later) < 4 else 3 * LEAST_MEDIAN_S
        if wait >= least and context.matters(min(wait * len(waits), waits.sum())):
            long = waits[waits >= least]
            evidence = (
                f"In {stream.name}, {len(long):,} of {len(waits):,} epochs wait an extra "
                f"{duration(long.mean())} for data as they start"
            )
            title, advice = "Each epoch waits for its first batch", _epoch_start_advice(stream)
            claim = Claim(stream, waits.sum(), cost, rows=stream.is_first | ~stream.is_step)
            fix = Fix(id="persistent_workers", value=True) if stream.restarts_workers else None
            yield Finding("epoch_start_stall", title, "data", claim, evidence, advice, fix=fix)


def _is_in_users_dataset(line: Line) -> bool:
    """Tells the user's own loading code from the line that only iterates over torch's loader."""
    return line.is_users and not _TORCHS_LOADING.match(line.calls or "")


def _setting(stream: Stream, name: str) -> str:
    """Names a DataLoader's argument as the user sets it. Transformers makes the loader itself."""
    return f"dataloader_{name}" if stream.trainer == "transformers" else name


def _input_advice(
    context: Context, stream: Stream, wait_s: float, rest_s: float, line: Line | None = None
) -> tuple[str, Fix | None]:
    """Says how to feed the loop faster. `wait_s` and `rest_s` make up a mean step."""
    text, fix = _loader_advice(stream, context.cpu_use(stream), wait_s, rest_s, line)
    if stream.loader.get("transforms"):
        text += " The DataSpec's transforms count too, and workers do not run them: move them to the dataset."
    if stream.loader.get("dispatched"):
        text += " Rank 0 reads for all ranks: try accelerator_config={'dispatch_batches': False}."
    return text, fix


def _loader_advice(
    stream: Stream, use: CpuUse | None, wait_s: float, rest_s: float, line: Line | None
) -> tuple[str, Fix | None]:
    workers, cores = stream.loader.get("num_workers"), min(stream.cores, use.cores) if use else stream.cores
    if workers is None:
        return f"Load batches in background workers, or make each one cheaper: {_CHEAPER}", None
    if use and use.worker_cores:
        shared = "one core" if use.worker_cores == 1 else f"{use.worker_cores} cores"
        return (
            f"The loader's {workers} workers share {shared}, so more of them will not help. Something has "
            "narrowed their affinity: undo that with os.sched_setaffinity in worker_init_fn, and look at "
            "KMP_AFFINITY and OMP_PROC_BIND."
        ), None
    # Workers are busy for the whole step; without them, loading takes just the wait.
    loading_s = workers * (wait_s + rest_s) if workers else wait_s
    if (rows := stream.loader.get("batch_size", 1)) > 1:
        is_in_memory = line is not None and "TensorDataset" in f"{line.calls} {line.function}"
        if is_in_memory or loading_s < _BARE_ROW_S * rows:
            return _WHOLE_BATCHES.format(duration(loading_s / rows)), None
    needed, spare = int(loading_s / max(rest_s, 1e-6)) + 1, cores - 1
    if line and line.waits and line.is_users:  # a worker that waits needs no core
        spare = max(spare, _MOST_WORKERS)
    facts = f"The loader has num_workers={workers}, and this rank has {counted(cores, 'core')}."
    if workers >= spare:
        text = f"{facts} More workers help only if they wait for I/O. Make each sample cheaper: {_CHEAPER}"
        return text, None
    text = f"{facts} Set {_setting(stream, 'num_workers')}={min(needed, spare)}"
    if not stream.loader.get("persistent_workers"):
        text += f" and {_setting(stream, 'persistent_workers')}=True"
    text += "."
    if needed > spare:
        text += f" That alone will not keep up, so also make each sample cheaper: {_CHEAPER}"
    return text, Fix(id="num_workers", value=min(needed, spare))


def _epoch_start_advice(stream: Stream) -> str:
    if stream.restarts_workers:
        workers = stream.loader["num_workers"]
        return (
            f"The loader starts its workers (num_workers={workers}) anew for each epoch. "
            f"Set {_setting(stream, 'persistent_workers')}=True."
        )
    return (
        "Do what the dataset or sampler does before its first batch (listing files, shuffling, filling a "
        "buffer) only once, or make epochs longer."
    )
