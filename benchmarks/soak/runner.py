"""Running a plan: start its job on the server, follow its output, and bring its faults on."""

import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .faults import small_disk, strike
from .plan import Place

_HANGS_AFTER_S = 90
_PROGRESS = re.compile(r"soak: rank (\d+) step (\d+) weights (\d+)")


class Job:
    """A job that runs, and afterwards what came of it."""

    def __init__(self, plan, place):
        self.plan, self.place = plan, place
        self.pids, self.statuses = [], []
        # For each rank, the checksum before the first step and after each one.
        self.weights = [[] for _ in range(plan.ranks)]
        self.output = ""  # on stderr
        self.stdouts = []
        self.has_hung = False
        self.ended = threading.Event()
        self._moved = threading.Condition()

    def wait_for_step(self, step):
        with self._moved:
            self._moved.wait_for(lambda: min(map(len, self.weights)) > step or self.ended.is_set())

    def follow(self, pipe):
        for line in pipe:
            if progress := _PROGRESS.match(line):
                with self._moved:
                    self.weights[int(progress[1])].append(int(progress[3]))
                    self._moved.notify_all()
            elif line.strip():
                self.output += line

    def signal_all(self, number):
        """Signals the ranks and what they have forked."""
        for pid in self.pids:
            with suppress(ProcessLookupError):
                os.killpg(pid, number)

    def end(self):
        self.signal_all(signal.SIGKILL)
        with self._moved:
            self.ended.set()
            self._moved.notify_all()


class Runner:
    """Owns the server. Use it in a `with` block."""

    def __enter__(self):
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.soak.server", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                cwd=Path(__file__).parents[2],
                env={**os.environ, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"},
            )
        return self

    def __exit__(self, *exception):
        self._connection.close()
        self._server.kill()
        self._server.wait()

    @contextmanager
    def finished(self, plan):
        """Runs a plan and yields its Job. The job's files last until the block ends."""
        with ExitStack() as stack:
            root = stack.enter_context(tempfile.TemporaryDirectory("-soak", ignore_cleanup_errors=True))
            place = Place(Path(root))
            place.disk.mkdir()
            if plan.has("full"):
                stack.enter_context(small_disk(place.disk))
            job = Job(plan, place)
            self._run(job)
            job.stdouts = [place.stdout(rank).read_text() for rank in range(plan.ranks)]
            yield job

    def _run(self, job):
        os.mkfifo(job.place.output)
        # A pipe with no writer has ended, so we are one until the job is over.
        writer = os.open(job.place.output, os.O_RDWR)
        with job.place.output.open(errors="replace") as pipe, ThreadPoolExecutor(8) as threads:
            tasks = [threads.submit(job.follow, pipe)]
            try:
                self._connection.send((job.plan, job.place))
                job.pids = self._connection.recv()
                tasks += [threads.submit(strike, fault, job) for fault in job.plan.faults]
                if not self._connection.poll(_HANGS_AFTER_S):
                    job.has_hung = True
                    job.signal_all(signal.SIGABRT)  # it prints the stacks of all threads
                job.statuses = self._connection.recv()
            finally:
                job.end()
                os.close(writer)
        for task in tasks:
            task.result()
