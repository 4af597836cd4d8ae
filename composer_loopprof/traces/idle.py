"""Why the GPU was idle: every idle microsecond gets one cause."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator

from .call_sites import CallSite, largest, of_call, of_stretch
from .intervals import Interval, Intervals
from .tree import Tree

CAUSES = ("data", "host_sync", "launch", "host_code", "other")
LOADER = "enumerate(DataLoader)#"
# A host that launches nothing for this long is doing something else. An eager operator takes a tenth of it.
_PAUSE_US = 1000
# A launch that takes longer is loading its kernel, or is held up by the driver.
_LONGEST_LAUNCH_US = 20_000
# From a launch's return to its kernel's start on an idle GPU, with room to spare.
_LATENCY_US = 50


class IdleTime:
    """Divides the idle time in a window by what the host was doing.

    A host that waits for the GPU lets the queue run empty, and so loses a head start as long as the wait. The
    wait costs the idle time that this head start would have covered: nothing, if the GPU stays busy.
    """

    def __init__(self, tree: Tree, window: Intervals) -> None:
        work = self._work = tree.device
        self._tree, self._loop = tree, (tree.steps or work.launches or work.all)[0]
        own = tree.threads.get(self._loop.thread, [])
        launches = set(work.launches)
        self._long_calls = [
            call
            for call in work.calls
            if call.tid == self._loop.tid
            and call.dur > (_LONGEST_LAUNCH_US if call in launches else _PAUSE_US)
        ]
        active = Intervals.of([*work.launches, *(call for call, _ in work.waits)])
        self._pauses = [gap for part in window for gap in active.gaps(*part) if gap[1] - gap[0] > _PAUSE_US]
        # Each of these three includes those before it, which take precedence.
        self._data = Intervals.of(span for span in own if span.name.startswith(LOADER))
        profiler = [span for span in own if (span.cat, span.name) == ("phase", "profiler")]
        self._other = self._data | Intervals.of([*self._long_calls, *profiler])
        self._host_code = self._other | self._pauses

        self.microseconds = dict.fromkeys(CAUSES, 0.0)
        self._lost_by_wait: dict[int, float] = defaultdict(float)
        self._lost_to_host_code: list[Interval] = []
        # The waits whose head start is not used up, by their position, with what is left of it.
        self._head_starts: dict[int, float] = {}
        next_wait = 0
        for start, end in self._gaps_due_to_the_host(window, has_steps=bool(tree.steps)):
            while next_wait < len(work.waits) and work.waits[next_wait][0].end <= end:
                self._head_starts[next_wait] = work.waits[next_wait][1]
                next_wait += 1
            self._charge(start, end)

    def _gaps_due_to_the_host(self, window: Intervals, has_steps: bool) -> Iterator[Interval]:
        """Yields the idle time in which nothing was queued, and charges the rest to `other`."""
        work, starts = self._work, [event.start for event in self._work.all]
        for start, end in (gap for part in window for gap in work.working.gaps(*part)):
            index = bisect_left(starts, end)
            if not work.launches or (not has_steps and index in (0, len(starts))):
                queued = start  # without steps, the trace's two ends may be anything
            elif index == len(starts):
                queued = end
            elif (launch := work.all[index].launch) and launch.end > start:
                queued = min(end, launch.end + _LATENCY_US)
            else:
                queued = start
            self.microseconds["other"] += end - queued
            if queued > start:
                yield start, queued

    def _charge(self, start: float, end: float) -> None:
        data = self._data.between(start, end)
        self.microseconds["data"] += data
        self.microseconds["other"] += max(0.0, self._other.between(start, end) - data)
        for piece in self._other.gaps(start, end):
            self._use_head_starts(self._other.between(start, piece[0]))
            start = piece[1]
            lost = self._use_head_starts(piece[1] - piece[0], is_charged=True)
            rest = (min(piece[0] + lost, piece[1]), piece[1])
            host_code = self._host_code.between(*rest)
            self.microseconds["host_sync"] += lost
            self.microseconds["host_code"] += host_code
            self.microseconds["launch"] += max(0.0, piece[1] - piece[0] - lost - host_code)
            if host_code:
                self._lost_to_host_code.append(rest)
        self._use_head_starts(self._other.between(start, end))

    def _use_head_starts(self, needed: float, is_charged: bool = False) -> float:
        """Covers idle time with the latest waits' head starts, and returns how much they covered."""
        covered = 0.0
        while self._head_starts and covered < needed:
            wait, head_start = self._head_starts.popitem()
            used = min(head_start, needed - covered)
            covered += used
            self._lost_by_wait[wait] += used if is_charged else 0.0
            if used < head_start:
                self._head_starts[wait] = head_start - used
                break
        return covered

    def sources(self) -> dict[str, list[CallSite]]:
        """Gives the largest sources of the causes that have any."""
        work, lost = self._work, Intervals(self._lost_to_host_code)
        waits = [(work.waits[wait][0], time) for wait, time in self._lost_by_wait.items() if time]
        pauses = [(pause, time) for pause in self._pauses if (time := lost.between(*pause))]
        in_calls = [(call, work.working.outside(call)) for call in self._long_calls]
        return {
            "host_sync": largest(of_call(self._tree, call, time) for call, time in waits),
            "host_code": largest(
                of_stretch(self._tree, self._loop.thread, pause, time) for pause, time in pauses
            ),
            "other": largest(CallSite(call.name, "", "", "", 1, time / 1e6) for call, time in in_calls),
        }
