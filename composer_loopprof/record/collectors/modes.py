"""Debugging aids that are on, and the size of autograd's graph. They are read at the end of a few steps."""

import os
import sys
import tracemalloc
from collections import Counter
from collections.abc import Iterator

import torch

from ...store.schema import BETWEEN_STEPS
from ..recording import Recording
from ..timeline import Row
from .base import Collector, CollectorContext

# Each stream's steps 1, 2, 4 and so on are looked at, and then one in so many.
_EVERY = 64


class Modes(Collector):
    """A step that was looked at has the quantity "graph_nodes", and one of 1 for each mode that was on."""

    name = "check for debug modes"

    def __init__(self, context: CollectorContext) -> None:
        super().__init__(context)
        self._steps: Counter[int] = Counter()

    def start(self, recording: Recording) -> None:
        self._nodes_so_far = torch.autograd._get_sequence_nr  # on this thread
        self._nodes = self._nodes_so_far()
        recording.watch_rows(self._row_ends)

    def _row_ends(self, row: Row, position: int) -> None:
        before, self._nodes = self._nodes, self._nodes_so_far()
        if row.flags & BETWEEN_STEPS:
            return
        steps = self._steps[row.stream] = self._steps[row.stream] + 1
        if steps % _EVERY == 0 or steps & (steps - 1) == 0:
            with self.context.faults.guard(f"the {self.name}"):
                seen = {"graph_nodes": max(0, self._nodes - before), **dict.fromkeys(_modes_on(), 1)}
                self.context.writer.add_quantities(position, dict(seen))


def _modes_on() -> Iterator[str]:
    if torch.is_anomaly_enabled():
        yield "anomaly detection"
    if os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
        yield "CUDA_LAUNCH_BLOCKING"
    if os.environ.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL":
        yield "TORCH_DISTRIBUTED_DEBUG"
    if tracemalloc.is_tracing():
        yield "tracemalloc"
    monitoring = getattr(sys, "monitoring", None)  # from Python 3.12
    if sys.gettrace() or (monitoring and monitoring.get_tool(monitoring.DEBUGGER_ID)):
        yield "Python tracer"
    # torch.profiler records stacks through the same hook.
    has_hook = sys.getprofile() and not torch.autograd._profiler_enabled()
    if has_hook or (monitoring and monitoring.get_tool(monitoring.PROFILER_ID)):
        yield "Python profiler"
