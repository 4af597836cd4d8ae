"""Ends a job after a training step, under any host, so that none of the script's later code runs."""

import os
import sys
import time
from contextlib import suppress
from typing import NoReturn

import psutil
import torch

from ...record.collectors import Collector, CollectorContext
from ...record.labels import PHASE
from ...record.passes import Pass
from ...record.recording import Recording
from ...record.timeline import Row
from ...store.schema import BETWEEN_STEPS, COMPILED
from ...tracing.requests import TraceRequest
from .plan import Plan, RankState
from .trial import TrialSetup

# What the findings need is any one of these, in steps and in seconds after the first two steps.
_ENOUGH = ((40, 2.0), (20, 4.0))
# Slow steps, and those that keep compiling, get less.
_LONGEST_S, _FEWEST_STEPS = 60.0, 8
# Workers may start anew for each epoch. If the next one is this near, the run waits to see that.
_NEAR_EPOCH_S = 10.0
_BACKWARD = PHASE["backward"].phase


class Ending:
    """Counts a process's training steps, over all its calls and profilers."""

    def __init__(self, plan: Plan, trial: TrialSetup | None) -> None:
        self._plan, self._trial = plan, trial
        self._last_step = plan.steps
        self._steps, self._steady_s, self._first_step_ended = 0, 0.0, 0.0
        self._has_trace = not plan.is_traced
        self._request: TraceRequest | None = None

    def collector(self, context: CollectorContext) -> Collector:
        return _EndingCollector(context, self)

    def call_starts(self, context: CollectorContext) -> None:
        self._request = None
        self._ask_for_trace(context, "train")

    def row_ends(self, context: CollectorContext, row: Row) -> None:
        """Notes a step that is in a trace. One that only warmed up may yet be left out."""
        if (cycle := context.tracer.cycle) and cycle.is_recording and not row.flags & BETWEEN_STEPS:
            self._has_trace = True

    def step_ended(self, context: CollectorContext, recording: Recording, pass_: Pass, row: Row) -> None:
        if pass_.name != "train" and not row.phases[_BACKWARD]:
            return
        self._steps += 1
        if self._steps == 1:
            if self._trial:
                self._trial.first_step_ended()
            self._first_step_ended = time.monotonic()
            self.write_state(context)
        if self._last_step is None:
            self._last_step = self._agree_on_last_step(pass_, row)
        if self._last_step is not None and self._steps >= self._last_step:
            self._end(context, recording)
        self._ask_for_trace(context, pass_.name)

    def _agree_on_last_step(self, pass_: Pass, row: Row) -> int | None:
        """The first rank that has seen enough names a step, far enough ahead for all to learn of it."""
        if self._steps > 2 and not row.flags & COMPILED:
            self._steady_s += sum(row.phases) / 1e9
        link = self._plan.path("last step")  # a link's target appears whole or not at all
        with suppress(FileExistsError):
            if self._has_seen_enough(pass_):
                link.symlink_to(str(self._steps + max(4, self._steps // 8)))
        return int(os.readlink(link)) if link.is_symlink() else None

    def _has_seen_enough(self, pass_: Pass) -> bool:
        if self._steps >= _FEWEST_STEPS and time.monotonic() - self._first_step_ended > _LONGEST_S:
            return True
        # Trials leave out their first fifth, and then have one whole epoch.
        wanted = 1.25 * (pass_.dataloader_len or 0) if pass_.has_workers else 0
        if self._steps < wanted and self._steady_s / self._steps * wanted < _NEAR_EPOCH_S:
            return False
        return any(self._steps >= steps and self._steady_s >= seconds for steps, seconds in _ENOUGH)

    def _ask_for_trace(self, context: CollectorContext, stream: str) -> None:
        """Traces the last steps, unless the schedule has traced any. On a GPU, one more step warms up."""
        if self._has_trace or self._request or self._last_step is None:
            return
        left, tracer = self._last_step - self._steps, context.tracer
        warm_up, traced = (0, 1) if tracer.cuda_device is None else (1, 2)
        is_wanted = self._trial or tracer.traces(stream, by_default=True)
        if is_wanted and left <= warm_up + traced:
            self._request = TraceRequest("the end of a short run", max(1, left - warm_up), stream)
            tracer.requests.append(self._request)

    def write_state(self, context: CollectorContext, is_over: bool = False) -> None:
        if self._steps:
            header, losses = context.attempt.header, self._trial.losses() if self._trial else []
            place = os.getpid(), header.rank, header.world_size
            RankState(*place, self._steps, is_over, losses, torch.backends.cudnn.benchmark).write(self._plan)

    def _end(self, context: CollectorContext, recording: Recording) -> NoReturn:
        """Saves the profile, and waits for the command to kill the job's processes.

        An exception would run the script's `finally` blocks and exit handlers. An exit would break the other
        ranks' connections, and let a parent process go on as if training were complete.
        """
        try:
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            recording.end_call()
            self.write_state(context, is_over=True)
            while self._plan.pid and psutil.pid_exists(self._plan.pid):
                time.sleep(0.1)
        finally:
            os._exit(0)


class _EndingCollector(Collector):
    name = "ending of a short run"

    def __init__(self, context: CollectorContext, ending: Ending) -> None:
        super().__init__(context)
        self._ending = ending

    def start(self, recording: Recording) -> None:
        def step_ended(pass_: Pass, row: Row) -> None:
            with self.context.faults.guard(f"the {self.name}"):
                self._ending.step_ended(self.context, recording, pass_, row)

        recording.watch_rows(lambda row, _: self._ending.row_ends(self.context, row))
        recording.step_watchers.append(step_ended)
        self._ending.call_starts(self.context)

    def stop(self, succeeded: bool) -> None:
        self._ending.write_state(self.context)
