"""One pass of a stream over its loader: an epoch, an evaluation, a prediction."""

from dataclasses import dataclass, field
from typing import Any

from ..phases import PHASES
from ..schedule import SKIP, ProfilerAction
from ..text import counted, duration, printable
from .timeline import Row, Span, no_time


@dataclass(eq=False, slots=True)
class Pass:
    name: str
    epoch: int
    # What the schedule is called with.
    state: Any
    is_traced: bool
    # Its time between steps, and the span that takes what nothing else claims.
    gap: Row
    root: Span
    step: Row | None = None
    step_span: Span | None = None
    action: ProfilerAction = SKIP
    first_batch: int = 0  # in the epoch; not 0 after a resume
    is_main: bool = False  # of the call's first stream
    steps: int = 0
    totals: list[int] = field(default_factory=no_time)

    @property
    def row(self) -> Row:
        return self.gap if self.step is None else self.step

    def describe(self) -> str:
        """One line: where the time of this pass went, largest first."""
        wall = sum(self.totals)
        shares = sorted(zip(self.totals, PHASES, strict=True), reverse=True)
        phases = ", ".join(f"{phase} {time / wall:.0%}" for time, phase in shares if time >= 0.005 * wall > 0)
        extent = f"{counted(self.steps, 'step')} in {duration(wall / 1e9)}"
        return f"{printable(self.name)} #{self.epoch}: {extent}; {phases}"
