"""A trace as a tree of events. Every analysis of a trace is a query on it."""

from bisect import bisect_right
from collections.abc import Iterable
from functools import cache, cached_property
from operator import attrgetter
from typing import Any

from .assemble import DATA_WAIT, LIBRARIES, MODULES
from .device_work import DeviceWork
from .intervals import Intervals
from .nesting import HALF_A_NANOSECOND, SIDE_TRACK, SIDE_TRACK_STRIDE, tracks
from .node import Node, is_users_frame
from .places import Places
from .repairs import STEP
from .scopes import BACKWARD_STEP, add_scopes
from .trace_file import DEVICE_WORK, FLOWS, LAUNCHES, Event, Thread, launch_finder

_CALLS = LAUNCHES | {"cpu_op"}
_START = attrgetter("ts")


class Tree:
    """A trace's events, each as a Node that is linked to what lies around it. The events are left unchanged.

    Attributes:
        spans: All spans, of the host and the GPU, in the order of the file.
        threads: The spans of each thread on the host, parents before their children.
        calls: The operators and CUDA calls among those.
        steps: The spans that torch.profiler puts around each step.
        device: The kernels and copies, and the CUDA calls.
        instants: Allocations, counters and other events without a length.
        places: Where the training thread was at each moment.
        module_types: The class of each module, by name, if our profiler wrote the trace.
    """

    def __init__(self, header: dict[str, Any], events: Iterable[Event]) -> None:
        self.header = header
        types = header.get(MODULES)
        self.module_types: dict[str, str] = types if isinstance(types, dict) else {}
        self.spans: list[Node] = []
        self.instants: list[Node] = []
        self.steps: list[Node] = []
        self.thread_names: dict[Thread, Any] = {}
        self._collect(events)

        self.places = Places(self.spans, self.steps)
        self.threads = tracks(span for span in self.spans if span.cat not in DEVICE_WORK)
        for track in self.threads.values():
            self._link_parents(track)
        self.calls = [span for track in self.threads.values() for span in track if span.cat in _CALLS]
        training = self.steps[0].thread if self.steps else None
        in_order = sorted(self.threads.values(), key=lambda track: (track[0].thread != training, track[0].ts))
        add_scopes(in_order, {span.name for span in self.spans if span.cat == "module"})
        self._mark_users_frames()
        self.device = self._link_launches()
        for instant in self.instants:
            self._hang(instant)

    def _collect(self, events: Iterable[Event]) -> None:
        for event in events:
            if event.ph == "M":
                if event.name == "thread_name":
                    self.thread_names[event.thread] = event.arguments().get("name")
            elif event.ph not in FLOWS:
                name, ts, dur = event.name, event.ts or 0.0, event.dur or 0.0
                node = Node(event.ph, name, event.cat, event.pid, event.tid, ts, dur, args=event.args)
                (self.spans if node.ph == "X" else self.instants).append(node)
                # Two kinds of span are written as operators, for old viewers or by an old torch.
                if name == DATA_WAIT:
                    node.cat = "data_wait"
                elif name.startswith(STEP) and node.ph == "X" and node.cat in ("user_annotation", "cpu_op"):
                    node.cat = "user_annotation"
                    self.steps.append(node)

    def _link_parents(self, track: list[Node]) -> None:
        parent: Node | None = None
        for span in track:
            while parent and parent.ts + parent.dur - span.ts < HALF_A_NANOSECOND:
                parent = parent.parent
            caller = parent
            while caller and (
                caller.cat not in _CALLS or caller.ts + caller.dur - span.ts < HALF_A_NANOSECOND
            ):
                caller = caller.caller
            span.parent, span.caller, span.place = parent, caller, self.places.at(span.ts)
            parent = span

    def _mark_users_frames(self) -> None:
        named = self.header.get(LIBRARIES)
        libraries = set(map(str, named)) if isinstance(named, list) else None
        is_users = cache(lambda name: is_users_frame(name, libraries))
        for span in self.spans:
            if span.cat == "python_function":
                span.is_users_frame = is_users(span.name)

    def _link_launches(self) -> DeviceWork:
        work = sorted((span for span in self.spans if span.cat in DEVICE_WORK), key=_START)
        side_tracks = {thread for thread, name in self.thread_names.items() if str(name).endswith(SIDE_TRACK)}
        for one in work if side_tracks else ():
            if one.thread in side_tracks and isinstance(one.tid, int):  # moved there for Perfetto's sake
                one.tid %= SIDE_TRACK_STRIDE
        calls = sorted((call for call in self.calls if call.cat in LAUNCHES), key=_START)
        launch_of = launch_finder(calls)
        for one in work:
            if launch := launch_of(one):
                one.launch, one.place, one.scope = launch, launch.place, launch.scope
        return DeviceWork(work, calls)

    def is_update(self, node: Node) -> bool:
        """Whether an operator or a kernel is the optimizer's work."""
        call = node.launch or node
        if call.cat in DEVICE_WORK:  # it was launched before the trace began
            return False
        is_models = call.scope.modules or call.scope.is_backward
        return (call.place[0] == "optimizer" and not is_models) or self._updates.between(
            call.ts, call.end
        ) > 0

    @cached_property
    def _updates(self) -> Intervals:
        """torch's spans around `optimizer.step()`, from the end of any backward pass that a closure ran."""
        backward = sorted((call for call in self.calls if call.name.startswith(BACKWARD_STEP)), key=_START)
        updates = []
        for span in self.spans:
            if span.name.startswith("Optimizer.step#") and span.cat != "gpu_user_annotation":
                begun = bisect_right(backward, span.end, key=_START)
                has_closure = begun and backward[begun - 1].ts > span.ts
                updates.append((backward[begun - 1].end if has_closure else span.ts, span.end))
        return Intervals(updates)

    def during(self, thread: Thread, start: float, end: float) -> Node:
        """Gives a node for a stretch of a thread, inside the spans that cover its middle nine tenths.

        The ends are left out because CUDA's clock and torch's differ a little.
        """
        slack = (end - start) / 20
        return self._hang(Node("X", "", None, *thread, start + slack, end - start - 2 * slack))

    def _hang(self, node: Node) -> Node:
        """Puts a node that is in no track beneath the innermost span that covers it."""
        track = self.threads.get(node.thread, [])
        begun = bisect_right(track, node.ts, key=_START)
        parent, end = track[begun - 1] if begun else None, node.end
        while parent and parent.end < end:
            parent = parent.parent
        node.parent, node.place = parent, self.places.at(node.ts)
        if parent:
            node.caller, node.scope = parent if parent.cat in _CALLS else parent.caller, parent.scope
        return node
