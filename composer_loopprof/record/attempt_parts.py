"""The parts that live for one attempt, wired together."""

import sys
import time
from functools import partial
from pathlib import PurePath

from ..background import BackgroundThread
from ..faults import Faults
from ..settings import Settings
from ..store.attempt import Attempt
from ..store.names import UNNAMED_RUN, fill
from ..store.schema import Header
from ..text import ranges, storable
from ..tracing.exporter import Exporter
from ..tracing.listeners import Listeners
from ..tracing.saver import Saver
from ..tracing.tracer import Tracer
from . import clock
from .collectors import COLLECTORS, CollectorContext
from .devices import device_facts, untimed_warning
from .job_info import JobInfo
from .labels import PHASE, SpanLabels
from .launchers import own_header, placement
from .machine import machine
from .process_life import command_id, start_up
from .recording import Recording
from .timeline import Timeline
from .writer import RecordWriter


class AttemptParts:
    """The writer, the tracer, the saver and the collectors. Their threads run only during a call."""

    def __init__(
        self,
        settings: Settings,
        job_info: JobInfo,
        faults: Faults,
        timeline: Timeline,
        labels: SpanLabels,
        listeners: Listeners,
        profiler_made: float,
    ) -> None:
        self.settings, self.job_info, self.faults = settings, job_info, faults
        place = placement()
        if settings.ranks and min(settings.ranks) >= place["world_size"] and place["rank"] == 0:
            faults.warn("ranks", f"no rank traces: this job has none of the ranks {ranges(settings.ranks)}.")
        fields = {**place, "run_name": job_info.run_name}
        header = _header(job_info, place, settings, profiler_made)
        self.attempt = attempt = Attempt(fill(settings.folder, fields), header, faults, settings.directory)
        self.writer = writer = RecordWriter(attempt, labels, faults)
        self.saver = Saver(attempt, job_info.upload, faults)
        exporter = Exporter(settings, self.saver, fields, listeners, faults)
        self.trace_folder = exporter.folder_of(settings.outputs[0])  # empty for the default
        self.tracer = tracer = Tracer(
            settings, timeline, exporter, self.saver, faults, header.rank, job_info.model, writer.add_event
        )
        context = CollectorContext(
            settings, job_info, faults, timeline, labels, attempt, writer, tracer, listeners
        )
        self.collectors = [kind(context) for kind in COLLECTORS]
        self.has_started = False  # a signal's exception may cut `start` short
        self.threads = {
            c: BackgroundThread(c.name, faults, c.tick, partial(getattr, c, "interval_s"))
            for c in self.collectors
            if c.interval_s
        }

    def start(self, recording: Recording) -> None:
        """Starts the parts for one call. `CallEnd` stops them."""
        self.has_started = False
        self.tracer.start()
        recording.watch_rows(self.tracer.row_ends)
        self.writer.start()
        self.saver.start()
        for collector in self.collectors:
            with self.faults.guard(f"the {collector.name}"):
                collector.start(recording)
        self.has_started = True
        recording.look_for_device = lambda: self._look_for_device(recording)
        recording.look_for_device()
        for collector, thread in self.threads.items():
            thread.start()
            thread.submit(collector.tick)

    def _look_for_device(self, recording: Recording) -> None:
        """Tells the tracer and the collectors of the job's GPU, if it is on one by now."""
        with self.faults.guard("looking for the GPU"):
            if (device := self.job_info.accelerator()) is None:
                return
            recording.look_for_device = None
            self.writer.update_machine(device_facts(device))
            if device.type != "cuda":
                self.faults.warn("device", untimed_warning(device))
                return
            self.tracer.cuda_device = device.index
            for collector in self.collectors:
                with self.faults.guard(f"the {collector.name}"):
                    collector.use_gpu(device.index)


def _header(job_info: JobInfo, place: dict[str, int], settings: Settings, profiler_made: float) -> Header:
    return own_header(
        place,
        run_name=storable(job_info.run_name),
        host=job_info.trainer,
        resumed=bool(job_info.resumed),  # a restored state may hold NumPy's numbers
        first_step=int(job_info.first_step),
        machine=machine(job_info.accelerator()),
        span_cost_s=_span_cost(),
        peak_flops=settings.peak_flops,
        start_up=start_up(profiler_made),
        started=time.time(),
        title=storable(title) if (title := job_info.title or _script_name(job_info, settings)) else None,
        collectives_in_other=job_info.collectives_in_other,
        evaluated_first=job_info.evaluated_first,
        command=settings.command or command_id(),
    )


def _script_name(job_info: JobInfo, settings: Settings) -> str | None:
    """Names an unnamed run of `loopprof run` after its script, or after the package of `python -m`."""
    if not settings.command or job_info.run_name != UNNAMED_RUN or not sys.argv:
        return None
    script = PurePath(sys.argv[0])
    return script.parent.name if script.name == "__main__.py" else script.name


def _span_cost() -> float:
    """Measures what timing one span costs on this machine, for the report's estimate of our own cost."""
    timeline, rounds = Timeline(), []
    for _ in range(5):
        began = clock.now()
        for _ in range(40):
            timeline.leave(timeline.enter(PHASE["other"]))
        rounds.append((clock.now() - began) / 40e9)
    return min(rounds)
