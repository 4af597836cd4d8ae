"""Work for which training stands still: checkpoints, evaluation and garbage collection."""

from collections.abc import Iterator

import numpy as np

from ...text import counted, duration
from ..patterns import ENOUGH_S, LEAST_MEDIAN_S, period_of
from ..report import Fix
from ..streams import Stream
from .base import Claim, Context, Finding, Side
from .batch_room import has_room

# Saving is worth some time.
CHECKPOINT_SHARE = 0.1
LEAST_CHECKPOINTS_S = 0.4
EVALUATION_SHARE = 0.3

CHECKPOINT_ADVICE = (
    "Save less often, save to a local disk and upload in the background, or leave out what a resume does "
    "not need."
)
COLLECTION_ADVICE = (
    "Call gc.freeze() once the model and data are built, so that collections skip them, and remove calls of "
    "gc.collect() from the loop."
)
_WITH_RANKS = {
    CHECKPOINT_ADVICE: "With many ranks, use sharded or asynchronous checkpoints.",
    COLLECTION_ADVICE: "Or use gc.disable(), and collect on all ranks in the same step.",
}
_LARGER_BATCH = {
    True: ", and use a larger batch size for it",
    None: ", and use a larger batch size for it if memory allows",
    False: "",
}
_EVALUATION_SETTINGS = {
    "composer": " (eval_interval, eval_subset_num_batches)",
    "lightning": " (val_check_interval, check_val_every_n_epoch, limit_val_batches)",
    "transformers": " (eval_strategy, eval_steps)",
}


def _for_ranks(advice: str, stream: Stream) -> str:
    return f"{advice} {_WITH_RANKS[advice]}" if stream.record.header.world_size > 1 else advice


def slow_checkpoint(context: Context) -> Iterator[Finding]:
    """Finds streams that spend much of the run on saving checkpoints."""
    for cost in context.costs("checkpoint"):
        times = cost.seconds.astype(np.float64)
        saves = times[times >= max(LEAST_MEDIAN_S, times.max() / 100)]
        if len(saves) > 1:  # the first also imports and inspects things
            saves[0] = min(saves[0], saves[1:].max())
        if saves.sum() >= LEAST_CHECKPOINTS_S and context.matters(saves.sum(), CHECKPOINT_SHARE):
            evidence = (
                f"Training stands still for {duration(saves.mean())} at each checkpoint, "
                f"{counted(len(saves), 'time')} in {counted(cost.stream.step_count, 'step')}"
            )
            title, claim = "Checkpoints are slow", Claim(cost.stream, saves.sum(), cost)
            advice = _for_ranks(CHECKPOINT_ADVICE, cost.stream)
            yield Finding("slow_checkpoint", title, cost.name, claim, evidence, advice)


def slow_eval(context: Context) -> Iterator[Finding]:
    """Finds evaluations that hold training up. The cure is to run fewer of their steps, not shorter ones."""
    training = next((stream for stream in context.streams if stream.trains), None)
    for stream in context.streams:
        if training is None or stream.trains:
            continue
        # What comes after training's last row is a call of its own, which held nothing up.
        is_inside = stream.positions < training.positions[-1]
        steps, passes = int((stream.is_step & is_inside).sum()), int((stream.is_first & is_inside).sum())
        seconds = min(stream.steady_s * steps / stream.step_count, stream.without_profiler[is_inside].sum())
        # A tiny job's evaluation is a large share of nothing.
        is_real = (
            np.quantile(stream.times.seconds[stream.is_usual], 0.25) >= 2 * LEAST_MEDIAN_S
            or seconds >= ENOUGH_S
        )
        if is_real and context.matters(seconds, EVALUATION_SHARE):
            evidence = (
                f"Training stands still for {stream.name} {counted(passes, 'time')}, for about "
                f"{duration(seconds / max(passes, 1))} each time"
            )
            claim = Claim(stream, seconds, side=Side.EITHER, saves=None)
            advice = (
                "Evaluate less often or on a subset of the batches"
                f"{_EVALUATION_SETTINGS.get(stream.trainer, '')}{_LARGER_BATCH[has_room(context)]}."
            )
            yield Finding("slow_eval", "Evaluation is slow", stream.name, claim, evidence, advice)


def gc_pauses(context: Context) -> Iterator[Finding]:
    """Finds streams that Python's garbage collector stops again and again."""
    for cost in context.costs("gc"):
        stream = cost.stream
        rows = np.flatnonzero((cost.seconds >= LEAST_MEDIAN_S) & ~stream.is_start_up)
        pauses, is_untraced = cost.seconds[rows], (stream.is_usual | ~stream.is_step)[rows]
        # One full collection comes to any job that has just imported torch.
        if len(rows) >= 3 and is_untraced.any() and context.matters(pauses.sum() - pauses.max()):
            period = period_of(stream.numbers[rows])
            evidence = (
                f"In {stream.name}, Python's garbage collector stops the loop {len(rows):,} times"
                f"{f', every {period} steps' if period else ''}, for up to {duration(pauses.max())}"
            )
            title, fix = "Garbage collection pauses the loop", Fix(id="gc_freeze", value=True)
            claim = Claim(stream, cost.seconds[~stream.is_start_up].sum(), cost)
            yield Finding(
                "gc_pauses", title, cost.name, claim, evidence, _for_ranks(COLLECTION_ADVICE, stream), fix=fix
            )
