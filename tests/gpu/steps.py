"""Plain loops whose steps are given as work for the simulated GPU."""

from contextlib import contextmanager
from itertools import pairwise

from pytest import approx

from composer_loopprof import Profiler, cyclic_schedule, load

MS = 1e-3


def ms(milliseconds, within=1.0):
    return approx(milliseconds * MS, abs=within * MS)


class Loop:
    def __init__(self, gpu, is_traced=False, folder="run", **settings):
        self.gpu, self.folder = gpu, folder
        tracing = (
            {"schedule": cyclic_schedule(skip_first=10, active=3)} if is_traced else {"trace_streams": []}
        )
        self.profiler = Profiler(folder=folder, **{**tracing, **settings})

    def phase(self, name, gpu_ms, host_ms):
        with self.profiler.marker(name):
            self.gpu.launch(gpu_ms * MS, host_ms * MS, kernels=max(1, round(2 * host_ms)))

    def forward_and_backward(self):
        self.phase("forward", 30, 5)
        self.phase("backward", 60, 8)

    @contextmanager
    def callback(self, name):
        recorder = self.profiler._recorder
        span = recorder.timeline.enter(recorder.labels.get("callback", name, "batch_end", "callbacks"))
        yield
        recorder.timeline.leave(span)

    def run(self, step, fetch=lambda: None, steps=100):
        """Runs `step(number)` for each batch, and returns the report."""

        def loader():
            for number in range(steps):
                fetch()
                yield number

        with self.profiler:
            for number in self.profiler.iterate(loader()):
                step(number)
            self.gpu.wait()
        return load(self.folder).to_dict()


def kinds(report):
    return [(finding["kind"], finding["subject"]) for finding in report["findings"]]


def first_row(text, header):
    """Gives the words of the line that follows the first line with this header."""
    lines = [line.split() for line in text.splitlines()]
    return next(row for above, row in pairwise(lines) if above[: len(header)] == header)
