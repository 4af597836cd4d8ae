"""Time that a job loses outside its steps: to a slow start, and to restarts."""

import math
from collections.abc import Iterator
from pathlib import PurePath

import numpy as np

from ...text import counted, duration
from ..lifetime import AttemptAccount, accounts_of, total
from ..report import Fix, Where
from .base import Claim, Context, Finding, Side

# Both count only what imports do not explain, since every job imports torch.
LEAST_START_S, START_SHARE = 8.0, 0.2
LEAST_RESTARTS_S, RESTARTS_SHARE = 60.0, 0.1
_LINE_SHARE = 0.25

# Each stage of start-up, with what to try if it is the longest.
_STAGES = {
    "before the profiler starts": (
        "That is imports and the script's own set-up. Cache prepared data and downloads, and keep the "
        "environment on a local disk. `python -X importtime` shows slow imports."
    ),
    "between the profiler's start and the loop": (
        "That is building the model, the data and the trainer, and loading a checkpoint. Cache prepared "
        "data, and load weights with mmap=True."
    ),
    "in the loop before its first step": (
        "That is the callbacks' set-up, starting the loader's workers, and reading again what a resume "
        "skips. The report's phases and callbacks say which."
    ),
    "in an unusually long first step": (
        "That is the first batch, connecting the ranks, and choosing kernels. The report's slowest steps "
        "say which."
    ),
}


def slow_start(context: Context) -> Iterator[Finding]:
    """Finds jobs that take long to reach their first step, beyond what imports explain."""
    accounts = accounts_of(context.all_streams)
    # In a notebook, the time before the loop may be the user's.
    starts = [one for one in accounts if not one.follows_failure and one.start_up.imports_s is not None]
    if not starts:
        return
    worst = max(starts, key=_beyond_imports_s)
    seconds, wall_s = sum(map(_beyond_imports_s, starts)), total(accounts)
    if _beyond_imports_s(worst) < LEAST_START_S or seconds < START_SHARE * (
        wall_s - total(accounts, "downtime")
    ):
        return
    whole_s, before = worst.parts["start_up"], worst.start_up
    in_loop_s = whole_s - before.before_profiler_s - before.before_call_s - worst.first_step_s
    lengths = (before.before_profiler_s, before.before_call_s, in_loop_s, worst.first_step_s)
    stages = dict(zip(_STAGES, lengths, strict=True))
    notable = (f"{duration(time)} {name}" for name, time in stages.items() if time >= 0.02 * whole_s)
    listed = ", and ".join(notable)
    evidence = f"Training begins after {duration(whole_s)}, which is "
    evidence += f"{duration(_beyond_imports_s(worst))} more than imports should need"
    if len(starts) > 1:
        evidence += f", and the job started {len(starts)} times"
    stages[next(iter(stages))] -= before.imports_s or 0.0
    longest = max(stages, key=stages.__getitem__)
    advice = f"Most is lost {longest}. {_STAGES[longest]}"
    title, remarks = "The job starts slowly", f"The job spends {listed}."
    where, line_s = _slowest_line(context, worst)
    if where is None or line_s < _LINE_SHARE * _beyond_imports_s(worst):
        where = None
    else:
        remarks += f" About {duration(line_s)} of that is at {PurePath(where['file']).name}:{where['line']}."
    claim = _outside_steps(seconds, wall_s)
    yield Finding("slow_start", title, "start-up", claim, evidence, advice, remarks, location=where)


def _slowest_line(context: Context, account: AttemptAccount) -> tuple[Where | None, float]:
    """Gives the line that took most of a start, before the loop or in its first step, with its seconds."""
    found: list[tuple[Where | None, float]] = [(None, 0.0)]
    if line := account.start_up.slowest_line:
        where = Where(file=line.file, line=line.line, function=line.function)
        found.append((where, account.start_up.slowest_line_s))
    for stream in context.all_streams[:1]:
        found += [(one.where, one.seconds) for one in stream.stacks.in_rows(stream.is_start_up).lines()[:1]]
    return max(found, key=lambda pair: pair[1])


def _outside_steps(seconds: float, wall_s: float) -> Claim:
    return Claim(None, seconds, side=Side.NEITHER, whole_s=wall_s)


def _beyond_imports_s(account: AttemptAccount) -> float:
    return max(0.0, account.parts["start_up"] - (account.start_up.imports_s or 0.0))


def lost_work(context: Context) -> Iterator[Finding]:
    """Finds jobs that repeat steps after restarts, or that restarts hold up for long."""
    accounts = accounts_of(context.all_streams)
    restarts = [account for account in accounts if account.follows_failure]
    repeated_s, wall_s = total(accounts, "repeated"), total(accounts)
    seconds = repeated_s + total(restarts, "downtime", "start_up")
    if not restarts or not (
        context.matters(repeated_s) or seconds >= max(LEAST_RESTARTS_S, RESTARTS_SHARE * wall_s)
    ):
        return
    steps = counted(sum(account.repeated_steps for account in accounts), "repeated step")
    evidence = (
        f"The job was restarted {counted(len(restarts), 'time')}. That cost {duration(repeated_s)} in "
        f"{steps}, {duration(total(restarts, 'downtime'))} of downtime and "
        f"{duration(total(restarts, 'start_up'))} of start-up"
    )
    advice, fix = _best_interval(context, total(accounts, "steps", "repeated") / len(restarts))
    claim = _outside_steps(seconds, wall_s)
    yield Finding("lost_work", "Restarts lose work", "restarts", claim, evidence, advice, fix=fix)


def _best_interval(context: Context, between_failures_s: float) -> tuple[str, Fix | None]:
    """Advises by Young's formula: the root of twice a save's time, times the time between failures."""
    for stream in context.streams:
        times = stream.host.phase("checkpoint").astype(np.float64)
        if stream.trains and times.any():
            # A checkpointer also runs in the steps in which it does not save.
            saves = times[times >= times.max() / 10]
            save_s = float(np.median(saves))
            steps = max(1, round(math.sqrt(2 * save_s * between_failures_s) / stream.median_step_s))
            return (
                f"A checkpoint takes {duration(save_s)}, and the job fails after "
                f"{duration(between_failures_s)} of training on average. A checkpoint interval of "
                f"{counted(steps, 'step')} ({duration(steps * stream.median_step_s)}) would cost least; "
                f"it saved {counted(len(saves), 'time')} in {counted(stream.step_count, 'step')}."
            ), Fix(id="checkpoint_interval", value=steps)
    return (
        'No checkpoint was timed. Save some, inside profiler.marker("checkpoint") in a loop of your own, and '
        "the report will say which checkpoint interval would cost least."
    ), None
