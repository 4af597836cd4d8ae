"""One call of the user's, such as `fit()`: the passes and steps in it, and their rows."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from operator import add
from typing import Any, NamedTuple

from msgspec import structs

from ..phases import GENERATE, PHASES, ROLLOUT
from ..schedule import SKIP
from ..store.schema import BETWEEN_STEPS, FIRST_IN_PASS, TRACED
from ..text import storable
from ..tracing.tracer import Tracer
from . import clock
from .batches import sizes_of
from .labels import OTHER, PHASE, STEP, SpanLabel, SpanLabels
from .passes import Pass
from .timeline import Row, Span, no_time
from .writer import RecordWriter

# Less than this between two steps is carried over into a later row, to keep the record small.
_LEAST_GAP_NS = 1_000_000
# A rollout may come before each update, which is too often for the pass watchers.
_LEAST_ROLLOUTS_NS = 100_000_000
_NUMBERS = (int, float)  # reading a tensor would wait for its device

# Is given a row before it is written, and its position in the record.
RowWatcher = Callable[[Row, int], None]


class HeldTime(NamedTuple):
    """Time that is kept apart until it is known which stream's step it belongs to."""

    row: Row
    span: Span
    outer: Row


class Recording:
    """Adapters may call these methods in any order: what was left open is closed, and nothing raises.

    Time outside all passes counts for the call's first stream.
    """

    def __init__(
        self, labels: SpanLabels, writer: RecordWriter, tracer: Tracer, only_evaluates: bool
    ) -> None:
        self.timeline, self.tracer = tracer.timeline, tracer
        self._row_watchers: list[RowWatcher] = []
        self._labels, self._writer, self._only_evaluates = labels, writer, only_evaluates
        self.totals: dict[str, list[int]] = defaultdict(no_time)
        self.steps: Counter[str] = Counter()
        # Set while the device clock runs. It fills the next two, in seconds, as the GPU finishes each row.
        self.time_row_on_device: Callable[[Pass, Row, int], None] | None = None
        self.device_totals: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(PHASES))
        self.device_steps: Counter[str] = Counter()
        # Set until the job's accelerator is found. A model may move late, so it is called at steps 1, 2, 4...
        self.look_for_device: Callable[[], None] | None = None
        self._steps_without_device = 0
        self.step_definitions: dict[str, str] = {}
        self.longest_traced_pass: int | None = None
        self.passes: list[Pass] = []
        # Are called before the stream changes, while the one that has just run is still current.
        self.pass_watchers: list[Callable[[], None]] = []
        self._told_at = 0
        # The samples in the latest batch, and the most that one had in a finished step of the main stream.
        self.batch = self.largest_batch = 0
        # Are called once a whole step has ended, and all of it is recorded.
        self.step_watchers: list[Callable[[Pass, Row], None]] = []
        # Ends the call as if it had returned, for a process that will not go on.
        self.end_call: Callable[[], None] = lambda: None
        self.current = self._outermost = self._push("", -1, 0, None, is_traced=False)

    def watch_rows(self, watcher: RowWatcher, first: bool = False) -> None:
        """Tells a watcher of each row that ends."""
        self._row_watchers.insert(0 if first else len(self._row_watchers), watcher)

    def name_first_stream(self, name: str, loader: dict[str, Any]) -> None:
        if self._outermost.gap.stream < 0:
            self._outermost.name, self._outermost.gap.stream = name, self._writer.stream_id(name, loader)

    def expect(self, stream_name: str, label: SpanLabel) -> None:
        """Gives a handler a row in the report even if it never runs."""
        self._writer.expect(stream_name, label.id)

    def define_step(self, stream_name: str, definition: str) -> None:
        """Says in a sentence what was taken for a step, where no trainer tells."""
        self.step_definitions[stream_name] = definition
        self._writer.add_event("step_definition", stream=stream_name, text=storable(definition))

    def is_in_pass(self, stream_name: str) -> bool:
        return any(pass_.name == stream_name for pass_ in self.passes[1:])

    def open_pass(
        self,
        name: str,
        epoch: int,
        state: Any,
        loader: dict[str, Any],
        first_step: int = 0,
        is_main: bool | None = None,
    ) -> Pass:
        """Opens a pass inside the current one. The main stream, which is traced by default, is the first."""
        self._tell_of_pass(name, outer=self.current)
        self.batch = 0
        self.tracer.pass_opens(name, len(self.passes))
        if name == "train" and self._outermost.name == GENERATE:  # that only came before training
            self.totals[GENERATE] = list(map(add, self.totals[GENERATE], self._outermost.totals))
            self._outermost.gap.stream, self._outermost.totals = -1, no_time()
        self.name_first_stream(name, loader)
        if is_main is None:
            is_main = name == self._outermost.name
        by_default = is_main or (self._only_evaluates and len(self.passes) == 1)
        is_traced = self.tracer.traces(name, by_default)
        if self.current is self._outermost and self._outermost.name == name:
            self._outermost.gap.step, self._outermost.gap.epoch = first_step, epoch
            self._write_gap(self._outermost)
        pass_ = self._push(name, self._writer.stream_id(name, loader), epoch, state, is_traced)
        pass_.gap.step = pass_.first_step = first_step
        pass_.is_main, pass_.has_workers = is_main, bool(loader.get("num_workers"))
        return pass_

    def _tell_of_pass(self, name: str, outer: Pass | None) -> None:
        is_too_soon = name == ROLLOUT and self.timeline.since - self._told_at < _LEAST_ROLLOUTS_NS
        if is_too_soon or (outer and outer.name == name):
            return
        self._told_at = self.timeline.since
        for watcher in self.pass_watchers:
            watcher()

    def _push(self, name: str, stream_id: int, epoch: int, state: Any, is_traced: bool) -> Pass:
        timeline = self.timeline
        timeline.row = gap = Row(stream_id, epoch, 0, BETWEEN_STEPS, clock.now(), no_time(), [])
        root = timeline.enter(self._labels.get("pass", name))
        self.current = Pass(timeline, name, epoch, state, is_traced, gap, root)
        self.passes.append(self.current)
        return self.current

    def begin_step(self, pass_: Pass, number: int | None = None, begun: Row | None = None) -> None:
        """Begins a step, by default with the pass's next number. `begun` has what it has taken already."""
        self._return_to(pass_)
        if number is None:
            number = pass_.first_step + pass_.steps
        if self.look_for_device:
            self._steps_without_device += 1
            if self._steps_without_device.bit_count() == 1:
                self.look_for_device()
        gap, timeline = pass_.gap, self.timeline
        timeline.error_site = None
        pass_.action = action = self.tracer.decide(pass_, number)
        if not pass_.steps:
            gap.step = number
        if gap.spans or pass_.root.own > _LEAST_GAP_NS:
            self._write_gap(pass_, only_if_notable=True)
        flags = (TRACED if self.tracer.is_tracing else 0) | (0 if pass_.steps else FIRST_IN_PASS)
        timeline.row = pass_.step = row = Row(gap.stream, pass_.epoch, number, flags, 0, no_time(), [])
        if begun:
            row.id, row.phases = begun.id, begun.phases
        if action is not SKIP:
            self.tracer.step_begins(pass_, number)
        pass_.step_span = span = timeline.enter(STEP)
        row.start = (begun or span).start

    def hold_time(self) -> HeldTime:
        """Keeps the time from now on out of all streams, until `end_hold`."""
        timeline, outer = self.timeline, self.timeline.row
        timeline.row = Row(-1, 0, 0, 0, clock.now(), no_time(), [])
        return HeldTime(timeline.row, timeline.enter(PHASE["other"]), outer)

    def end_hold(self, held: HeldTime) -> Row:
        """Ends the spans that began since `hold_time`, and returns their time."""
        self.timeline.leave_scope(held.span, held.outer)
        return held.row

    def add_to_step(self, pass_: Pass, held: Row) -> None:
        """Adds time that was held to the pass's open step, or begins a step with it."""
        if pass_.step:
            pass_.step.phases[:] = map(add, pass_.step.phases, held.phases)
        else:
            self.begin_step(pass_, begun=held)

    def add_unclaimed_time(self, nanoseconds: int) -> None:
        """Adds time that belongs to no step, such as that before the call, to the innermost span."""
        self.timeline.top.own += nanoseconds

    def count_batch(self, batch: Any, samples: float | None = None, tokens: float | None = None) -> None:
        """Adds a batch to what the innermost step has worked on, with what its trainer knows of its size."""
        if self.current.step is None:
            return
        sizes = sizes_of(batch)
        if isinstance(samples, _NUMBERS) and samples:
            sizes["samples"] = samples
        if isinstance(tokens, _NUMBERS) and tokens and "padding" not in sizes:  # trainers count padding too
            sizes["tokens"] = tokens
        self.count_sizes(sizes)

    def count_sizes(self, sizes: dict[str, float]) -> None:
        counted = self.current.quantities
        self.batch = int(sizes.get("samples", 0))
        for name, amount in sizes.items():
            counted[name] = counted.get(name, 0) + amount

    def count(self, quantity: str, amount: float) -> None:
        """Adds to the user's own count for the innermost step, or for the next if none is open."""
        stated = self.current.stated_quantities
        stated[quantity] = stated.get(quantity, 0) + amount

    def counter_of_next_row(self) -> Callable[[dict[str, float]], None]:
        """Returns a function that takes quantities for the next row to end, even after it has."""
        return partial(self._writer.add_quantities, self._writer.next_position)

    def end_step(self, pass_: Pass, *, is_complete: bool = True, has_batch: bool = True) -> None:
        """Ends the open step. One that had no batch, or was cut short, counts as time between steps."""
        row, span = pass_.step, pass_.step_span
        if row is None or span is None:
            return
        while self.current is not pass_:
            self.close_pass(self.current, is_complete=is_complete)
        pass_.step = pass_.step_span = None
        self.timeline.leave_scope(span, pass_.gap)
        if is_complete and has_batch:
            pass_.steps += 1
            if self.batch > self.largest_batch and pass_.is_main and not self.timeline.error_site:
                self.largest_batch = self.batch
        else:
            row.flags = BETWEEN_STEPS
            if not has_batch and pass_.steps > 0:
                row.step -= 1  # the time after a step has that step's number
        pass_.gap.step, pass_.gap.start = row.step, span.end
        position = self._write(pass_, row)
        self._write_quantities(pass_, row, position)
        if not row.flags and not self.time_row_on_device:
            self.tracer.watch_for_slowdown(pass_.name, sum(row.phases))
        if pass_.action is not SKIP:
            if is_complete or not has_batch:
                self.tracer.step_ended(pass_, is_cancelled=not has_batch)
            else:
                self.tracer.end_cycle(is_whole=False)
            pass_.action = SKIP
        if is_complete and has_batch:
            for watcher in self.step_watchers:
                watcher(pass_, row)

    def end_batches(self, pass_: Pass) -> None:
        """Notes that no step follows in this pass, so its cycle need not stay open for the epoch's end."""
        self.end_step(pass_)
        if self.tracer.cycle is not None and self.tracer.cycle.owner is pass_:
            self.tracer.end_cycle(is_whole=False)

    def close_pass(self, pass_: Pass, *, is_complete: bool = True) -> None:
        if pass_ not in self.passes:
            return
        while self.current is not pass_:
            self.close_pass(self.current, is_complete=is_complete)
        self.end_step(pass_, is_complete=is_complete)
        self.end_batches(pass_)
        self._tell_of_pass(pass_.name, outer=self.passes[-2] if pass_ is not self._outermost else None)
        self.passes.pop()
        if self.passes:
            self.current = self.passes[-1]
        self.timeline.leave_scope(pass_.root, self.current.row)
        self._write_gap(pass_)
        if pass_.gap.stream >= 0:
            self.totals[pass_.name] = list(map(add, self.totals[pass_.name], pass_.totals))
            self.steps[pass_.name] += pass_.steps
        if pass_.name == self._outermost.name:
            self._outermost.gap.step, self._outermost.gap.epoch = pass_.gap.step, pass_.epoch
        if pass_.is_traced:
            self.longest_traced_pass = max(self.longest_traced_pass or 0, pass_.steps)
        self.current.gap.start = self.timeline.since
        self.tracer.pass_closed(len(self.passes))

    def place_of_error(self) -> dict[str, Any]:
        """Gives the stream, step and phase in which the latest exception was first seen."""
        if (site := self.timeline.error_site) is None or site.row.stream < 0:
            return {"phase": site and PHASES[site.phase]}
        stream = self._writer.streams[site.row.stream].name
        is_in_loop = any(self.steps.values()) or site.row is not self._outermost.gap
        place = {"stream": stream, "step": int(site.row.step), "phase": PHASES[site.phase]}
        return place if is_in_loop else {}

    def close(self, is_complete: bool) -> None:
        self.close_pass(self._outermost, is_complete=is_complete)

    def _return_to(self, pass_: Pass) -> None:
        if pass_ in self.passes:
            while self.current is not pass_:
                self.close_pass(self.current)
            self.end_step(pass_)
        else:  # closed along with an outer step, as when two loaders are zipped
            self.timeline.row = pass_.gap
            pass_.root = self.timeline.enter(pass_.root.label)
            self.steps[pass_.name] -= pass_.steps
            pass_.totals = no_time()
            self.passes.append(pass_)
            self.current = pass_

    def _write_gap(self, pass_: Pass, only_if_notable: bool = False) -> None:
        gap, root = pass_.gap, pass_.root
        if gap.stream < 0:
            return
        if root.end < 0:
            self.timeline.settle()
            gap.phases[OTHER] += root.own
            root.own = 0
        if only_if_notable and sum(gap.phases) < _LEAST_GAP_NS and len(gap.spans) < 100:
            return
        ended = structs.replace(gap, phases=gap.phases[:])
        gap.phases[:], gap.spans, gap.overflow = no_time(), [], None  # in place, as open spans hold this list
        self._write(pass_, ended)

    def _write(self, pass_: Pass, row: Row) -> int:
        """Hands a row to its watchers and to the record, and returns its position there."""
        pass_.totals = list(map(add, pass_.totals, row.phases))
        position = self._writer.next_position
        for watcher in self._row_watchers:
            watcher(row, position)
        self._writer.add_row(row, position)
        if self.time_row_on_device:
            self.time_row_on_device(pass_, row, position)
        return position

    def _write_quantities(self, pass_: Pass, row: Row, position: int) -> None:
        quantities = pass_.quantities | pass_.stated_quantities
        pass_.quantities, pass_.stated_quantities = {}, {}
        if not row.flags & BETWEEN_STEPS:
            self._writer.add_quantities(position, quantities)
            for name, amount in quantities.items():
                pass_.total_quantities[name] = pass_.total_quantities.get(name, 0) + amount
