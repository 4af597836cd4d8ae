"""One call of the user's, such as `fit()`: the passes and steps in it, and their rows."""

from collections import Counter, defaultdict
from collections.abc import Callable
from operator import add
from typing import Any

from ..schedule import SKIP
from ..store.schema import BETWEEN_STEPS, FIRST_IN_PASS, TRACED
from .accounts import OTHER, STEP, Account, Accounts
from .demands import SlowdownWatch
from .journal import Journal
from .passes import Pass
from .timeline import Row, Timeline, no_time
from .tracer import Tracer

# Less than this between two steps is carried over into a later row, to keep the record small.
_LEAST_GAP_NS = 1_000_000


class Call:
    """Hosts may call these methods in any order: what was left open is closed, and nothing raises.

    Time outside all passes counts for the call's first stream.
    """

    def __init__(
        self,
        timeline: Timeline,
        accounts: Accounts,
        journal: Journal,
        tracer: Tracer,
        trace_streams: frozenset[str] | None,
        traces_every_stream: bool,
        slowdown: SlowdownWatch | None,
    ) -> None:
        self._slowdown = slowdown
        self.timeline, self.tracer = timeline, tracer
        # Told of each row before it is written: the row, the list that its spans add to, and its position.
        self.row_watchers: list[Callable[[Row, list[int], int], None]] = []
        self._accounts, self._journal = accounts, journal
        self._trace_streams, self._traces_every_stream = trace_streams, traces_every_stream
        self.totals: dict[str, list[int]] = defaultdict(no_time)
        self.steps: Counter[str] = Counter()
        self.longest_traced_pass: int | None = None
        self.passes: list[Pass] = []
        self.current = self._outermost = self._push("", -1, 0, None, is_traced=False)

    def name_first_stream(self, name: str, loader: dict[str, Any]) -> None:
        if self._outermost.gap.stream < 0:
            self._outermost.name, self._outermost.gap.stream = name, self._journal.stream_id(name, loader)

    def expect(self, stream_name: str, account: Account) -> None:
        """Gives a handler a row in the report even if it never runs."""
        self._journal.expect(stream_name, account.id)

    def open_pass(
        self, name: str, epoch: int, state: Any, loader: dict[str, Any], first_step: int = 0
    ) -> Pass:
        self.name_first_stream(name, loader)
        if self._trace_streams is not None:
            is_traced = name in self._trace_streams
        else:
            is_traced = name == self._outermost.name or (self._traces_every_stream and len(self.passes) == 1)
        if self.current is self._outermost and self._outermost.name == name:
            self._outermost.gap.step, self._outermost.gap.epoch = first_step, epoch
            self._write_gap(self._outermost)
        stream = self._push(name, self._journal.stream_id(name, loader), epoch, state, is_traced)
        stream.gap.step, stream.is_main = first_step, name == self._outermost.name
        return stream

    def _push(self, name: str, stream_id: int, epoch: int, state: Any, is_traced: bool) -> Pass:
        timeline = self.timeline
        timeline.row = gap = Row(stream_id, epoch, 0, BETWEEN_STEPS, timeline.clock(), no_time(), [])
        self.current = Pass(
            name, epoch, state, is_traced, gap, timeline.enter(self._accounts.get("pass", name))
        )
        self.passes.append(self.current)
        return self.current

    def begin_step(self, stream: Pass, number: int) -> None:
        if stream is not self.current or stream.step is not None:
            self._return_to(stream)
        gap, timeline = stream.gap, self.timeline
        stream.action = action = self.tracer.decide(stream, number)
        if not stream.steps:
            gap.step = number
        if gap.spans or stream.root.own > _LEAST_GAP_NS:
            self._write_gap(stream, only_if_notable=True)
        flags = (0 if self.tracer.cycle is None else TRACED) | (0 if stream.steps else FIRST_IN_PASS)
        timeline.row = stream.step = row = Row(gap.stream, stream.epoch, number, flags, 0, no_time(), [])
        if action is not SKIP:
            self.tracer.step_begins(stream, number)
        stream.step_span = span = timeline.enter(STEP)
        row.start = span.start

    def end_step(self, stream: Pass, *, is_complete: bool = True, has_batch: bool = True) -> None:
        """One that found the loader empty, or that an exception cut short, counts as time between steps."""
        row, span = stream.step, stream.step_span
        if row is None or span is None:
            return
        while self.current is not stream:
            self.close_pass(self.current, is_complete=is_complete)
        stream.step = stream.step_span = None
        self.timeline.leave_scope(span, stream.gap)
        if is_complete and has_batch:
            stream.steps += 1
            if (
                self._slowdown
                and not row.flags
                and (demand := self._slowdown.observe(stream.name, sum(row.phases)))
            ):
                self.tracer.demands.append(demand)
        else:
            row.flags = BETWEEN_STEPS
            row.step -= not has_batch and stream.steps > 0
        stream.gap.step, stream.gap.start = row.step, span.end
        self._write(stream, row, row.phases)
        if stream.action is not SKIP:
            if is_complete or not has_batch:
                self.tracer.step_ended(stream, is_cancelled=not has_batch)
            else:
                self.tracer.end_cycle(is_whole=False)
            stream.action = SKIP

    def end_batches(self, stream: Pass) -> None:
        """No more steps follow in this pass, so its cycle need not stay open for the epoch's end."""
        self.end_step(stream)
        if self.tracer.cycle is not None and self.tracer.cycle.owner is stream:
            self.tracer.end_cycle(is_whole=False)

    def close_pass(self, stream: Pass, *, is_complete: bool = True) -> None:
        if stream not in self.passes:
            return
        while self.current is not stream:
            self.close_pass(self.current, is_complete=is_complete)
        self.end_step(stream, is_complete=is_complete)
        self.end_batches(stream)
        self.passes.pop()
        if self.passes:
            self.current = self.passes[-1]
        self.timeline.leave_scope(stream.root, self.current.row)
        self._write_gap(stream)
        if stream.gap.stream >= 0:
            self.totals[stream.name] = list(map(add, self.totals[stream.name], stream.totals))
            self.steps[stream.name] += stream.steps
        if stream.name == self._outermost.name:
            self._outermost.gap.step, self._outermost.gap.epoch = stream.gap.step, stream.epoch
        if stream.is_traced:
            self.longest_traced_pass = max(self.longest_traced_pass or 0, stream.steps)
        self.current.gap.start = self.timeline.since

    def close(self, is_complete: bool) -> None:
        self.close_pass(self._outermost, is_complete=is_complete)

    def _return_to(self, stream: Pass) -> None:
        if stream in self.passes:
            while self.current is not stream:
                self.close_pass(self.current)
            self.end_step(stream)
        else:  # closed along with an outer step, as when two loaders are zipped
            self.timeline.row = stream.gap
            stream.root = self.timeline.enter(stream.root.account)
            self.steps[stream.name] -= stream.steps
            stream.totals = no_time()
            self.passes.append(stream)
            self.current = stream

    def _write_gap(self, stream: Pass, only_if_notable: bool = False) -> None:
        gap, root = stream.gap, stream.root
        if gap.stream < 0:
            return
        if root.end < 0:
            self.timeline.settle()
            gap.phases[OTHER] += root.own
            root.own = 0
        if only_if_notable and sum(gap.phases) < _LEAST_GAP_NS and len(gap.spans) < 100:
            return
        copy = Row(
            gap.stream, gap.epoch, gap.step, gap.flags, gap.start, gap.phases[:], gap.spans, gap.overflow
        )
        gap.phases[:], gap.spans, gap.overflow = no_time(), [], None  # open spans hold this very list
        self._write(stream, copy, gap.phases)

    def _write(self, stream: Pass, row: Row, ledger: list[int]) -> None:
        stream.totals = list(map(add, stream.totals, row.phases))
        for watcher in self.row_watchers:
            watcher(row, ledger, self._journal.next_position)
        self._journal.add(row)
