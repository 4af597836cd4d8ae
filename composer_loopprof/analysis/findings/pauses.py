"""Work for which training stands still: checkpoints, evaluation and garbage collection."""

from collections.abc import Iterator

import numpy as np

from ...text import counted, duration
from ..patterns import ENOUGH_S, LEAST_MEDIAN_S, period_of
from .base import Context, Finding

CHECKPOINT_SHARE = 0.1
LEAST_CHECKPOINTS_S = 0.4
EVALUATION_SHARE = 0.3

CHECKPOINT_ADVICE = (
    "Save less often, save to a local disk and upload in the background, or leave out what a resume does "
    "not need. With many ranks, use sharded or asynchronous checkpoints."
)
EVALUATION_ADVICE = (
    "Evaluate less often or on a subset of the batches (in Composer: eval_interval, "
    "eval_subset_num_batches), and use a larger batch size for it."
)
COLLECTION_ADVICE = (
    "Call gc.freeze() once the model and data are built, so that collections skip them, and remove calls of "
    "gc.collect() from the loop. With several ranks, use gc.disable() and collect on all of them in the "
    "same step."
)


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
            title = "Checkpoints are slow"
            yield Finding.about(cost, "slow_checkpoint", title, saves.sum(), evidence, CHECKPOINT_ADVICE)


def slow_eval(context: Context) -> Iterator[Finding]:
    """Finds evaluations that hold training up, unless earlier findings explain half of their time."""
    training = next((stream for stream in context.streams if stream.trains), None)
    for stream in context.streams:
        if training is None or stream.trains:
            continue
        # What comes after training's last row is a call of its own, which held nothing up.
        is_inside = stream.positions < training.positions[-1]
        steps, passes = int((stream.is_step & is_inside).sum()), int((stream.is_first & is_inside).sum())
        seconds = min(stream.steady_s * steps / stream.step_count, stream.without_profiler[is_inside].sum())
        is_real = (
            np.quantile(stream.seconds[stream.is_usual], 0.25) >= 2 * LEAST_MEDIAN_S or seconds >= ENOUGH_S
        )
        explained_s = context.explained_s(stream)
        if is_real and context.matters(seconds, EVALUATION_SHARE) and seconds > 2 * explained_s:
            evidence = (
                f"Training stands still for {stream.name} {counted(passes, 'time')}, for "
                f"{counted(steps, 'step')} of {duration(stream.usual_step_s)} in all"
            )
            if explained_s:
                evidence += ", less what other findings explain"
            title, seconds = "Evaluation is slow", seconds - explained_s
            yield Finding(
                "slow_eval",
                title,
                stream,
                stream.name,
                seconds,
                evidence,
                EVALUATION_ADVICE,
                shortens_steps=False,
            )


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
            title, seconds = "Garbage collection pauses the loop", cost.seconds[~stream.is_start_up].sum()
            yield Finding.about(cost, "gc_pauses", title, seconds, evidence, COLLECTION_ADVICE)
