"""One pass of a stream over its loader: an epoch, an evaluation, a prediction."""

from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from ..phases import PHASES
from ..schedule import SKIP, ProfilerAction, TorchSchedule
from ..text import counted, duration, printable
from .labels import SpanLabel
from .timeline import Row, Span, Timeline, no_time

# No one accumulates gradients over more batches. Past this, the update that we wait for is not coming.
MAX_BATCHES_PER_STEP = 1_024


class Timestamp(Struct):
    epoch: int = 0
    batch: int = 0
    batch_in_epoch: int = 0


@dataclass(eq=False, slots=True)
class Pass:
    """Where a stream stands. Unless its trainer has a state of its own, it is the schedule's `state` too."""

    timeline: Timeline
    name: str
    epoch: int
    trainer_state: Any
    is_traced: bool
    # Its time between steps, and the span that takes what nothing else claims.
    gap: Row
    root: Span
    step: Row | None = None
    step_span: Span | None = None
    action: ProfilerAction = SKIP
    first_step: int = 0
    first_batch: int = 0  # in the epoch; not 0 after a resume
    is_main: bool = False  # of the call's first stream
    steps: int = 0
    steps_before: int = 0  # in the stream's earlier passes
    # From this pass's start to the end of training, if the trainer knows that.
    planned_steps: int | None = None
    has_workers: bool = False  # whether its loader prepares batches while the loop goes on
    batches_without_update: int = 0
    totals: list[int] = field(default_factory=no_time)
    # In seconds, as far as the GPU has come.
    device_totals: list[float] = field(default_factory=lambda: [0.0] * len(PHASES))

    # What the open step has worked on, such as {"samples": 32}.
    quantities: dict[str, float] = field(default_factory=dict)
    # What the user says of that, which goes before what was read from the batches.
    stated_quantities: dict[str, float] = field(default_factory=dict)
    # What its finished steps have worked on.
    total_quantities: dict[str, float] = field(default_factory=dict)
    # The span that `switch` began.
    stretch: Span | None = None
    # These two are for the schedule, under the names that Composer's State has for them.
    profiler: Any = None
    dataloader_len: int | None = None

    @property
    def dataloader_label(self) -> str:
        return self.name

    @property
    def timestamp(self) -> Timestamp:
        return Timestamp(self.epoch, self.first_step + self.steps, self.first_batch + self.steps)

    @property
    def state(self) -> Any:
        return self if self.trainer_state is None else self.trainer_state

    def ask(self, schedule: Any) -> Any:
        """Returns the schedule's action for the next step."""
        if isinstance(schedule, TorchSchedule):
            return schedule.action_at(self.steps_before + self.steps)
        return schedule(self.state)

    @property
    def is_used_up(self) -> bool:
        return self.first_batch + self.steps == self.dataloader_len

    @property
    def is_accumulating(self) -> bool:
        """Whether the open step has had a batch, and waits for the optimizer."""
        return 0 < self.batches_without_update < MAX_BATCHES_PER_STEP

    def switch(self, label: SpanLabel | None) -> None:
        """Ends the stretch of time that the last switch began, and charges the next to the label."""
        if self.stretch is not None:
            self.timeline.leave(self.stretch)
        self.stretch = None if label is None else self.timeline.enter(label)

    def is_in(self, label: SpanLabel) -> bool:
        """Whether the last switch was to this label, and nothing else has begun since."""
        return self.stretch is self.timeline.top and self.timeline.top.label is label

    @property
    def row(self) -> Row:
        return self.gap if self.step is None else self.step

    def seconds_by_phase(self) -> tuple[dict[str, float], dict[str, float]]:
        """Gives the host's seconds and the GPU's. The latter are empty unless they cover most of the pass."""
        host = {phase: time / 1e9 for phase, time in zip(PHASES, self.totals, strict=True) if time}
        device = {phase: time for phase, time in zip(PHASES, self.device_totals, strict=True) if time}
        return host, device if 2 * sum(device.values()) > sum(host.values()) else {}

    def metrics(self) -> dict[str, float]:
        """Gives the seconds and this rank's throughput, for a trainer's loggers once the pass has ended."""
        host, device = self.seconds_by_phase()
        seconds = {**(device or host), "wall": sum(host.values())}
        if device:
            seconds |= {f"host/{phase}": time for phase, time in host.items()}
        values = {f"{name}_s": time for name, time in seconds.items()}
        for name in ("samples", "tokens"):
            if self.total_quantities.get(name) and seconds["wall"]:
                values[f"{name}_per_s"] = self.total_quantities[name] / seconds["wall"]
        return {f"loopprof/{self.name}/{name}": value for name, value in values.items()}

    def describe(self) -> str:
        """One line: where the time of this pass went, largest first."""
        host, device = self.seconds_by_phase()
        whole = sum((device or host).values())
        shares = sorted(((time / whole, phase) for phase, time in (device or host).items()), reverse=True)
        phases = ", ".join(f"{phase} {share:.0%}" for share, phase in shares if share >= 0.005)
        extent = f"{counted(self.steps, 'step')} in {duration(sum(host.values()))}"
        return f"{printable(self.name)} #{self.epoch}: {extent}; {'on the GPU, ' if device else ''}{phases}"
