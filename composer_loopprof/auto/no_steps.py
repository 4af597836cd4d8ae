"""The slow lines of a script in which no step is found. Until one is, its stack is sampled into memory."""

import time
from collections import deque
from typing import Any

from ..faults import ignoring
from ..record.collectors.stacks import StackSampler
from ..record.sampling.thread import Sample, SamplingThread
from ..views.hot_lines import hot_lines_section

_MOST_SAMPLES = 10_000


class WholeScript:
    """Samples the thread that creates it."""

    def __init__(self) -> None:
        self._samples: deque[Sample] = deque(maxlen=_MOST_SAMPLES)
        self._thread = SamplingThread(time.monotonic(), afterwards=self._samples.append)
        with ignoring(RuntimeError):  # no thread can be started
            self._thread.start()

    def stop(self) -> None:
        self._thread.stop()

    def record(self, profiler: Any, warning: str) -> list[str]:
        """Writes a run that has the samples and no step, and returns its slow lines as text."""
        recorder = profiler._recorder
        if not self._samples or not recorder.settings.sample_stacks:
            return []
        recorder.faults.seen["no loop"] = warning
        recorder.faults.unsaved.append(warning)
        with profiler:
            recorder.recording.add_unclaimed_time(round(1e9 * sum(one.seconds for one in self._samples)))
            recorder.collector(StackSampler).add_earlier(self._samples)
        streams = profiler.summary().to_dict()["streams"].values()
        lines = [line for stream in streams for line in hot_lines_section(stream)]
        return [*lines, f"Full report:  loopprof report {recorder.attempt.shown_folder}"]
