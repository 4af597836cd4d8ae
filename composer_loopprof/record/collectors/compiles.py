"""What torch.compile compiled, when and why. It is read from dynamo's own log of compiles, with no hook."""

import inspect
import linecache
import re
import sys
import time
from typing import Any

from ...store.schema import COMPILED
from ...text import storable
from .. import clock
from ..recording import Recording
from ..timeline import Row, Span
from .base import Collector

# dynamo keeps its last 64 compiles, and a model with many graph breaks has more in one step.
_COMPILES_KEPT = 512
_LONGEST_GUARD = 200
_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')
_AT_LIMIT = re.compile("(recompile|cache_size)[ _]limit")

Place = tuple[str, int, str]  # a file, a line and a function


class Compiles(Collector):
    """Adds a `compile` event and a span for each compile, and flags its row as COMPILED."""

    name = "compile log"

    def start(self, recording: Recording) -> None:
        self._dynamo: Any = None
        self._latest: Any = None
        self._functions: dict[str, Place] = {}  # by dynamo's number for the frame
        self._waiting: list[tuple[int, int, Any]] = []  # a compile's start, its end and its entry
        self._began = clock.now()
        self._find_dynamo()
        recording.watch_rows(self._row_ends, first=True)  # so that the others see the flag

    def stop(self, succeeded: bool) -> None:
        if self._dynamo:
            self._dynamo.set_compilation_metrics_limit(self._limit)

    def _find_dynamo(self) -> None:
        """Importing it takes seconds, so that is left to the job."""
        dynamo: Any = sys.modules.get("torch._dynamo.utils")
        if hasattr(dynamo, "set_compilation_metrics_limit"):
            self._dynamo, self._limit = dynamo, dynamo._compilation_metrics.maxlen
            dynamo.set_compilation_metrics_limit(max(self._limit, _COMPILES_KEPT))

    def _row_ends(self, row: Row, phase_totals: list[int], position: int) -> None:
        try:
            if self._dynamo is None:
                self._find_dynamo()
            log = self._dynamo and self._dynamo._compilation_metrics
            if log and log[-1] is not self._latest:
                self._take_new(list(log))
            if self._waiting:
                self._charge(row)
        except Exception as error:
            self.context.faults.failed(f"the {self.name}", error)

    def _take_new(self, log: list[Any]) -> None:
        first = next((at + 1 for at, entry in enumerate(log) if entry is self._latest), 0)
        self._latest, to_clock = log[-1], clock.now() - time.time_ns()
        for entry in log[first:]:
            if entry.co_name:
                self._functions[_numbers(entry)[0]] = entry.co_filename, entry.co_firstlineno, entry.co_name
            start, end = (to_clock + 1000 * at for at in (entry.start_time_us, entry.end_time_us))
            if start >= self._began:
                self._waiting.append((start, end, entry))

    def _charge(self, row: Row) -> None:
        """Gives the row its compiles. Earlier ones are left for the step around it."""
        context, own = self.context, [one for one in self._waiting if one[0] >= row.start]
        del self._waiting[len(self._waiting) - len(own) :]
        for start, end, entry in own:
            span = Span(context.labels.get("compile", "compile"), start, own=end - start, end=end)
            row.add(span)
            row.flags |= COMPILED
            context.tracer.add_overlap(span)
            stream = context.writer.streams[row.stream].name
            details = self._describe(entry)
            context.writer.add_event("compile", span.own / 1e9, stream=stream, step=row.step, **details)

    def _describe(self, entry: Any) -> dict[str, Any]:
        frame, number = _numbers(entry)
        function = self._functions.get(frame, ("", 0, "a function"))
        reason = getattr(entry, "recompile_reason", None) or ""
        guard = _guard_in(reason)
        if frames := _FRAME.findall(reason):
            place = frames[-1][0], int(frames[-1][1]), frames[-1][2]
        else:
            place = _first_use(guard, function)
        if _AT_LIMIT.search(entry.fail_reason or ""):
            part = "eager"
        elif entry.co_name:
            part = "forward"
        else:
            part = "runtime" if entry.is_runtime and entry.is_forward is not False else "backward"
        return {
            "part": part,
            "function": storable(function[2]),
            "frame": frame,
            "number": number,
            "guard": storable(guard),
            "place": (storable(place[0]), place[1], storable(place[2])),
        }


def _numbers(entry: Any) -> tuple[str, int]:
    """Gives dynamo's number for the frame, and how often that had been compiled before."""
    frame, _, number = str(entry.compile_id).rpartition("/")
    return frame, int(number) if number.isdigit() else 0


def _guard_in(reason: str) -> str:
    """Cuts the guard out of a text such as `0/1: self.level == 1   # a comment`."""
    guard = re.sub(r"^\S+/\d+: ", "", reason.partition("\n")[0]).partition("  #")[0]
    return " ".join(guard.split())[:_LONGEST_GUARD]


def _first_use(guard: str, function: Place) -> Place:
    """Finds the function's first line that has the guard's subject. Older versions of torch name no line."""
    file, first, name = function
    subject = re.search(r"(\w+)\W* (?:==|is|size|stride|dtype)\b|(\w+)\W* ==", guard)
    lines = linecache.getlines(file)[first - 1 :]
    if subject and lines:
        word = re.compile(rf"\b{subject[1] or subject[2]}\b")
        for offset, line in enumerate(inspect.getblock(lines)):
            if word.search(line):
                return file, first + offset, name
    return function
