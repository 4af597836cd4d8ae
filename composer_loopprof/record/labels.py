"""The things that time is charged to: phases, callbacks, markers and the gaps between events."""

import threading
from collections import Counter

from msgspec import Struct

from ..faults import Faults
from ..phases import PHASES
from ..text import storable

MAX_NAMES = {"marker": 1_000, "callback": 10_000}
MAX_NAME_LENGTH = 200


class SpanLabel(Struct, gc=False, eq=False):
    id: int
    kind: str
    name: str
    event: str
    phase: int
    # Whether each call is kept in the record. A phase's time is kept per step.
    has_row: bool = False
    composer_name: str = ""
    categories: tuple[str, ...] = ()


PHASE = {name: SpanLabel(index, "phase", name, "", index) for index, name in enumerate(PHASES)}
OTHER, PROFILER = PHASE["other"].phase, PHASE["profiler"].phase
STEP = SpanLabel(len(PHASES), "step", "step", "", OTHER)
GARBAGE_COLLECTION = SpanLabel(len(PHASES) + 1, "gc", "garbage collection", "", OTHER, has_row=True)


class SpanLabels:
    def __init__(self, faults: Faults) -> None:
        self.all = [*PHASE.values(), STEP, GARBAGE_COLLECTION]
        self._faults = faults
        self._known: dict[tuple[str, str, str], SpanLabel] = {}
        self._sizes: Counter[str] = Counter()
        self._lock = threading.RLock()

    def get(self, kind: str, name: str, event: str = "", phase: str = "other") -> SpanLabel:
        key = (kind, storable(name)[:MAX_NAME_LENGTH], storable(event)[:MAX_NAME_LENGTH])
        with self._lock:
            if key not in self._known and self._sizes[kind] >= (limit := MAX_NAMES.get(kind, 10_000)):
                self._faults.warn(
                    f"{kind} names", f"over {limit:,} {kind} names; further ones share one row."
                )
                key = (kind, f"(further {kind} names)", "")
            if key not in self._known:
                self._known[key] = SpanLabel(len(self.all), *key, PHASE[phase].phase, has_row=kind != "pass")
                self.all.append(self._known[key])
                self._sizes[kind] += 1
            return self._known[key]

    def after_fork(self) -> None:
        self._lock = threading.RLock()
