"""Tells a loop that stands still from one that works for long, by looking at it once a second."""

import re
import time
from traceback import walk_tb

from msgspec import structs

from ...calls import calls_from, cause_of, stack_from
from ...faults import Faults, is_from_signal
from ...store.communication import Communication
from ...store.live import CHECKPOINT, COMPILE, EVALUATION, Heartbeat, Standstill
from ...store.schema import Frame
from ..sampling.frames import StackReader
from ..sampling.thread import running_frames
from .bystanders import awaited_workers, dead_workers, other_threads, stack_lines, users_line
from .collectives import call_in, communication, is_from_collective

_WORK_BY_FILE = {
    COMPILE: re.compile(
        r"torch/(_dynamo/convert_frame|_inductor/(\w*compile|codecache)|utils/cpp_ext)|triton/comp"
    ),
    CHECKPOINT: re.compile(r"torch/(serialization|distributed/checkpoint/)|safetensors/"),
}
# By the names of the user's functions, markers and streams.
_WORK_BY_NAME = {
    COMPILE: re.compile(r"(?<![a-z])compil"),
    CHECKPOINT: re.compile(r"(?<![a-z])(checkpoint|ckpt|save(?![a-z]))"),
    EVALUATION: re.compile(r"(?<![a-z])(eval|validat|(val|valid)(?![a-z]))"),
}
_COLLECTIVES = "reading the state of the collectives"
_WAITS_FOR_THREADS = ("threading", "queue", "concurrent")
# Of one core. A process that sleeps takes far less, with all our threads.
_COMPUTING_SHARE = 0.2


def work_named(name: str) -> str:
    """Gives the kind of long work that a name speaks of, if any."""
    return next((work for work, pattern in _WORK_BY_NAME.items() if pattern.search(name.lower())), "")


def _work_in(stack: list[Frame]) -> str:
    files = " ".join(frame.file.replace("\\", "/") for frame in stack if frame.package)
    by_file = (work for work, pattern in _WORK_BY_FILE.items() if pattern.search(files))
    # The outermost function, such as `train_and_evaluate`, may hold the whole loop.
    own = [frame.function for frame in stack if not frame.package and "train" not in frame.function.lower()]
    return next(by_file, "") or work_named(" ".join(name.rpartition(".")[2] for name in own))


class StandstillWatch:
    """Fills in the part of a heartbeat that is about hangs."""

    def __init__(self, faults: Faults) -> None:
        self._faults, self._reader = faults, StackReader()
        self._longest_s = 0.0
        self.begin_call()

    def begin_call(self) -> None:
        self._place: object = None  # the span and the stack at the last look
        self._span: object = None
        self._since = self._cpu_s = 0.0
        self._communication: Communication | None = None
        self._open_s = 0.0  # of the present standstill, if it counts toward the longest
        self._last: tuple[int, Heartbeat] | None = None  # the longest one of the latest step that had any
        self._end = Heartbeat(state="failed")  # what the call's last heartbeat takes over

    def look(self, beat: Heartbeat, thread: int | None, span: object, steps: int, work: str = "") -> None:
        """Looks at the loop's thread. With None, the loop is known to move.

        Args:
            span: Anything that differs from one span to the next.
            steps: How many have ended.
            work: The long work that the span is part of, if any.
        """
        if thread is None or not self._describe(beat, thread, span, work):
            self._place = None
            self._restart(0.0)
        elif beat.standstill:
            is_own = not (beat.standstill.work or beat.is_starting or self._waits_for_peers())
            self._open_s = beat.standstill.seconds if is_own else 0.0
            if not self._last or self._last[0] != steps or beat.standstill.seconds >= _seconds(self._last[1]):
                self._last = steps, beat
        beat.longest_standstill_s = self._longest_s

    def _waits_for_peers(self) -> bool:
        return bool(self._communication and (self._communication.pending or self._communication.implied))

    def _restart(self, seconds_ago: float) -> None:
        self._longest_s, self._open_s = max(self._longest_s, self._open_s), 0.0
        self._since, self._cpu_s = time.monotonic() - seconds_ago, time.process_time()
        self._communication = None

    def _describe(self, beat: Heartbeat, thread: int, span: object, work: str) -> bool:
        frames = running_frames()
        if (frame := frames.pop(thread, None)) is None:
            return False
        stack = self._reader.frames(calls_from(frame))
        beat.stack = stack_lines(stack)
        beat.standstill = still = Standstill(where=users_line(stack), work=work or _work_in(stack))
        if (span, beat.stack) != self._place:
            self._restart(0.0 if span == self._span else min(beat.span_s, 2.0))
            self._place, self._span = (span, beat.stack), span
            return True
        with self._faults.guard(_COLLECTIVES):
            beat.communication = communication(call_in(frame))
        # A GPU may be working through its queue while the host stands still.
        if self._communication not in (None, beat.communication):
            self._restart(0.0)
        self._communication = beat.communication
        still.seconds = time.monotonic() - self._since
        still.is_computing = time.process_time() - self._cpu_s > _COMPUTING_SHARE * still.seconds
        still.workers = awaited_workers(stack_from(frame))
        waits_for_threads = not still.workers and stack[-1].package in _WAITS_FOR_THREADS
        still.threads = other_threads(frames, self._reader, with_libraries=waits_for_threads)
        if waits_for_threads:  # one of them may read the loader
            still.workers = awaited_workers(one for top in frames.values() for one in stack_from(top))
        return True

    def note_failure(self, error: BaseException | None, steps: int) -> None:
        """Keeps the standstill that an interrupt or a timeout has ended. It runs on the training thread."""
        error = None if error is None else cause_of(error)
        is_waiting = error is not None and is_from_collective(error)
        is_interrupt = not isinstance(error, Exception) or is_from_signal(error)
        if self._last and self._last[0] == steps and (is_waiting or is_interrupt):
            self._end = structs.replace(self._last[1])
        frames = [frame for frame, _ in walk_tb(None if error is None else error.__traceback__)]
        if is_waiting and frames:
            self._end.has_failed_waiting = True
            self._end.communication = self._end.communication or call_in(frames[-1])
        elif dead := dead_workers(error, frames):
            self._end.standstill = Standstill(workers=dead)

    def describe_end(self, beat: Heartbeat) -> None:
        """Fills in a call's last heartbeat. Its counts show the peers which collectives it has left out."""
        end, known = self._end, self._end.communication or Communication()
        beat.stack, beat.standstill, beat.is_starting = end.stack, end.standstill, end.is_starting
        beat.has_failed_waiting, beat.longest_standstill_s = end.has_failed_waiting, end.longest_standstill_s
        with self._faults.guard(_COLLECTIVES):
            beat.communication = known if known.groups else communication(known)
        if beat.communication and not (known.groups or end.has_failed_waiting):
            beat.communication.pending = []  # a GPU is still finishing them


def _seconds(beat: Heartbeat) -> float:
    return beat.standstill.seconds if beat.standstill else 0.0
