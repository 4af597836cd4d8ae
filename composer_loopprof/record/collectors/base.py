"""What a collector is, and what it is given."""

from dataclasses import dataclass

from ...faults import Faults
from ...settings import Settings
from ...store.attempt import Attempt
from ...tracing.listeners import Listeners
from ...tracing.tracer import Tracer
from ..job_info import JobInfo
from ..labels import SpanLabels
from ..recording import Recording
from ..timeline import Timeline
from ..writer import RecordWriter


@dataclass(frozen=True)
class CollectorContext:
    """The parts of one attempt that collectors read from and write to."""

    settings: Settings
    job_info: JobInfo
    faults: Faults
    timeline: Timeline
    labels: SpanLabels
    attempt: Attempt
    writer: RecordWriter
    tracer: Tracer
    listeners: Listeners


class Collector:
    """One source of data. It lives for one attempt, and what its methods raise becomes a warning."""

    # As warnings and its thread call it.
    name = ""
    # None: it has no thread, and `tick` is never called.
    interval_s: float | None = None

    def __init__(self, context: CollectorContext) -> None:
        self.context = context

    def start(self, recording: Recording) -> None:
        """Begins to collect. Runs on the training thread, so it must not touch the run folder."""

    def use_gpu(self, device: int) -> None:
        """Learns which CUDA device the job uses: after `start`, or at a later step if the model moves."""

    def tick(self) -> None:
        """Does the periodic work, on its own thread: after `start`, at each interval, and after `stop`."""

    def stop(self, succeeded: bool) -> None:
        """Hands its last data to the record and undoes `start`. Runs on the training thread."""

    def after_fork(self) -> None:
        """Goes quiet in a forked child, such as a loader's worker. It must free nothing of the parent's."""
