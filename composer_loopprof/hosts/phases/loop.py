"""What a `PhaseWatcher` reports to."""

import threading
from typing import Any

from ...faults import Faults
from ...record.labels import SpanLabel, SpanLabels
from ...record.timeline import Timeline
from ..generation.stream import GenerateStream
from .models import Model


class Loop:
    """Is told what the job does, and works out its steps from that."""

    timeline: Timeline
    labels: SpanLabels
    faults: Faults
    generations: GenerateStream | None = None  # while a call is recorded

    @property
    def is_recording(self) -> bool:
        return self.timeline.thread == threading.get_ident()

    def is_timed(self, label: SpanLabel, module: Any = None) -> bool:
        """Tells whether work that begins now gets this phase, or stays with the span around it."""
        return True

    def call_starts(self, model: Model, inputs: Any) -> None: ...
    def got_samples(self, count: int) -> None: ...
    def backward_starts(self) -> None: ...
    def backward_ends(self) -> None: ...
    def update_starts(self, optimizer: Any) -> None: ...
    def update_ends(self, optimizer: Any) -> None: ...
    def back_in_script(self) -> None: ...
