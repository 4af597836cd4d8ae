"""What torch.compile compiled, when and why. It is read from dynamo's own log of compiles, with no hook."""

import dis
import os
import re
import sys
import time
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from ...calls import line_at
from ...masking import masked_line
from ...store.schema import COMPILED, GRAPH_BREAK
from ...text import storable, valid_unicode
from ...whose_code import is_users_file
from .. import clock
from ..recording import Recording
from ..timeline import Row, Span
from .base import Collector

# dynamo keeps its last 64 compiles, and a model with many graph breaks has more in one step.
_COMPILES_KEPT = 512
_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')
_AT_LIMIT = re.compile("(recompile|cache_size)[ _]limit")
# Breaks that someone has asked for, or that any compiled training step has.
_MEANT_BREAK = re.compile(r"disable\b|graph_break\b|Tensor\.backward|\.zero_grad\b")
_OUR_FOLDER, _TORCH_FOLDER = f"{Path(__file__).parents[2]}{os.sep}", f"{Path(torch.__file__).parent}{os.sep}"
_RESUMED = re.compile(r"^(?:torch_dynamo_resume_in_)+(\w+?)(?:_at_\d+)+$")

CodeLocation = tuple[str, int, str]  # a file, a line and a function


class Compiles(Collector):
    """Adds a `compile` event and a span for each compile, and flags its row as COMPILED.

    It also adds a GRAPH_BREAK event for each line at which a graph ends.
    """

    name = "compile log"

    def start(self, recording: Recording) -> None:
        self._dynamo: Any = None
        self._latest: Any = None
        self._functions: dict[str, CodeLocation] = {}  # by dynamo's number for the frame
        self._waiting: list[tuple[int, int, Any]] = []  # a compile's start, its end and its entry
        self._began = clock.now()
        self._broken_lines: set[tuple[str, int]] = set()
        self._find_dynamo()
        self._seen_breaks = self._breaks()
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

    def _row_ends(self, row: Row, position: int) -> None:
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
        """Gives the row the compiles that began in it. Earlier ones wait for an outer step's row."""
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
        if own:
            self._add_new_breaks(context.writer.streams[row.stream].name)

    def _breaks(self) -> dict[int, Any]:
        """Gives dynamo's notes of graph breaks by their identity, since a reset empties its list."""
        return {id(one): one for one in getattr(self._dynamo, "graph_break_reasons", ())}

    def _add_new_breaks(self, stream: str) -> None:
        seen, self._seen_breaks = self._seen_breaks, self._breaks()
        for one in (one for key, one in self._seen_breaks.items() if key not in seen):
            if (place := _place_of_break(one)) and place[:2] not in self._broken_lines:
                self._broken_lines.add(place[:2])
                reason = masked_line(valid_unicode(one.reason.strip().partition("\n")[0]))
                self.context.writer.add_event(GRAPH_BREAK, stream=stream, place=place, reason=reason)

    def _describe(self, entry: Any) -> dict[str, Any]:
        frame, number = _numbers(entry)
        function = self._functions.get(frame, ("", 0, "a function"))
        reason = getattr(entry, "recompile_reason", None) or ""
        guard = _guard_in(reason)
        if frames := _FRAME.findall(reason):
            place = frames[-1][0], int(frames[-1][1]), frames[-1][2]
        else:
            place = _first_use(guard, function, list(self._dynamo.orig_code_map.values.values()))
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
            "guard": guard,
            "place": (valid_unicode(place[0]), place[1], storable(place[2])),
        }


def _numbers(entry: Any) -> tuple[str, int]:
    """Gives dynamo's number for the frame, and how often that had been compiled before."""
    frame, _, number = str(entry.compile_id).rpartition("/")
    return frame, int(number) if number.isdigit() else 0


def _place_of_break(note: Any) -> CodeLocation | None:
    """Gives the innermost line of the user's, or else of a library. Some breaks are not theirs to fix."""
    frames = list(note.user_stack or ())
    is_ours = any(frame.filename.startswith(_OUR_FOLDER) for frame in frames)
    if is_ours or _MEANT_BREAK.search(note.reason.partition("Hint:")[0]):
        return None
    outside_torch = [frame for frame in frames if not frame.filename.startswith(_TORCH_FOLDER)]
    for frame in ([one for one in frames if is_users_file(one.filename)] or outside_torch)[-1:]:
        return valid_unicode(frame.filename), frame.lineno or 0, storable(_RESUMED.sub(r"\1", frame.name))
    return None


def _guard_in(reason: str) -> str:
    """Cuts the guard out of a text such as `0/1: self.level == 1   # a comment`, and masks it."""
    guard = re.sub(r"^\S+/\d+: ", "", reason.partition("\n")[0]).partition("  #")[0]
    return masked_line(valid_unicode(" ".join(guard.split())))


def _first_use(guard: str, function: CodeLocation, compiled: list[CodeType]) -> CodeLocation:
    """Finds the function's first line that has the guard's subject. Older versions of torch name no line.

    It looks in the code that was compiled, since the file may have changed.
    """
    subject = re.search(r"\b(\w+)\W* (?:==|is|size|stride|dtype)\b|\b(\w+)\W* ==", guard)
    code = next(
        (one for one in compiled if (one.co_filename, one.co_firstlineno, one.co_name) == function), None
    )
    if not subject or not code or (word := subject[1] or subject[2]) in code.co_varnames[: code.co_argcount]:
        return function
    offset = next((one.offset for one in dis.get_instructions(code) if one.argval == word), -1)
    return function[0], line_at(code, offset) or function[1], function[2]
