"""Where in its step the training thread was at each moment of a trace."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence

from .nesting import with_ancestors
from .trace_file import Event

# The phase, then the callbacks and markers inside it.
Place = tuple[str, ...]
# In a trace that torch alone wrote, or before the trace began.
NOWHERE: Place = ("",)
_PARTS_OF_A_STEP = frozenset({"phase", "callback", "marker"})


class Places:
    """The training thread's places over time. The work of other threads, backward above all, goes by them."""

    def __init__(self, spans: Sequence[Event], steps: Sequence[Event]) -> None:
        thread = steps[0].thread if steps else None
        # On a GPU, a hook on autograd's thread may have marked the phase `backward`.
        ours = [
            e
            for e in spans
            if e.cat in _PARTS_OF_A_STEP and steps and (e.thread == thread or e.cat == "phase")
        ]
        ours.sort(key=lambda event: (event.start, -event.end))
        self._outside: Place = ("other",) if ours else NOWHERE
        changes: list[tuple[float, float, Place]] = []
        places: dict[int, Place] = {}
        for event, ancestors in with_ancestors(ours):
            outer = places[id(ancestors[-1])] if ancestors else self._outside
            if event.cat == "marker":
                places[id(event)] = (*outer, event.name)
            else:
                phase = str(event.arguments().get("phase", event.name))
                places[id(event)] = (phase,) if event.cat == "phase" else (phase, event.name)
            changes += [
                (event.start, len(ancestors), places[id(event)]),
                (event.end, -1 - len(ancestors), outer),
            ]
        changes.sort(key=lambda change: change[:2])
        self._times = [time for time, _, _ in changes]
        self._places = [place for _, _, place in changes]
        self.microseconds: dict[Place, float] = defaultdict(float)
        for place, start, end in zip(self._places, self._times, self._times[1:], strict=False):
            if place != self._outside:
                self.microseconds[place] += end - start
        whole = sum(event.dur or 0.0 for event in (*steps, *(e for e in spans if e.cat == "step")))
        self.microseconds[self._outside] = max(0.0, whole - sum(self.microseconds.values()))

    def at(self, time: float) -> Place:
        index = bisect_right(self._times, time)
        return self._places[index - 1] if index else self._outside
