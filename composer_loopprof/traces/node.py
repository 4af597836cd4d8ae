"""An event in a trace's tree, with what it knows of its surroundings."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from ..whose_code import is_users_file
from .assemble import MODEL
from .places import NOWHERE, Place
from .trace_file import DEVICE_WORK, Event

# How torch names a Python frame. The line is the one at which the function starts.
FRAME = re.compile(r"(?P<file>[^<].*)\((?P<line>\d{1,9})\): (?P<function>.+)")
MODULE_FRAME = "nn.Module: "

T = TypeVar("T")


class Scope(Struct, frozen=True, eq=False):
    """Which part of the model's work an event is. A span shares it with those inside it."""

    # All that it counts for: the modules around it and those that hold them. The model's own name is empty.
    modules: frozenset[str] = frozenset()
    is_backward: bool = False
    is_recomputed: bool = False  # a module's forward inside the backward pass
    # In the backward pass, the operator whose gradient is computed.
    forward: "Node | None" = None


OUTSIDE_THE_MODEL = Scope()


class Node(Event, eq=False, gc=True):
    """One event. Work on a GPU has the surroundings of its launch: its place, scope, module and line."""

    ts: float = 0.0
    dur: float = 0.0
    # The innermost span of its thread in which it began, and the innermost operator or CUDA call of those.
    parent: "Node | None" = None
    caller: "Node | None" = None
    # Of work on a GPU, the CUDA call that queued it. It is None if that came before the trace began.
    launch: "Node | None" = None
    place: Place = NOWHERE
    scope: Scope = OUTSIDE_THE_MODEL
    is_users_frame: bool = False

    @property
    def seconds(self) -> float:
        return self.dur / 1e6

    @property
    def stream(self) -> int | str | None:
        """The GPU's stream that it ran on, or None on the host."""
        return self.tid if self.cat in DEVICE_WORK else None

    def around(self) -> Iterator["Node"]:
        """Yields the spans on the host that it lies in, innermost first, beginning with itself."""
        first = self.launch or self
        yield first
        span = first.parent
        while span:
            if span.ts + span.dur > first.ts:  # torch's spans may outlast their parents
                yield span
            span = span.parent

    def operators(self) -> Iterator["Node"]:
        """Yields the operators that it lies in, innermost first, beginning with itself if it is one."""
        call: Node | None = self.launch or self
        while call:
            if call.cat == "cpu_op":
                yield call
            call = call.caller

    @property
    def module(self) -> str:
        """The name of its innermost module, or in backward that of its forward operator. It may be empty."""
        if self.scope.forward:
            return self.scope.forward.module
        spans = list(self.around())
        ours = (span.name for span in spans if span.cat == "module" and span.name != MODEL)
        torchs = (s.name.removeprefix(MODULE_FRAME) for s in spans if s.name.startswith(MODULE_FRAME))
        return next(ours, "") or next(torchs, "")

    @property
    def line(self) -> str:
        """The user's innermost FRAME, or in backward that of its forward operator. It needs stacks."""
        if self.scope.forward and (line := self.scope.forward.line):
            return line
        if frame := next((span.name for span in self.around() if span.is_users_frame), ""):
            return frame
        # Before torch 1.11, an operator had its stack as an argument.
        return next(filter(is_users_frame, self._of_operator("Call stack", str, "").split(";")), "")

    @property
    def shapes(self) -> list[list[Any]]:
        """The shape of each input of its innermost operator. A list of tensors has a list of shapes."""
        return self._of_operator("Input Dims", list[list[Any]], [])

    @property
    def dtypes(self) -> list[str]:
        """The type of each of those inputs, as torch names it: "float", "c10::BFloat16" or "Scalar"."""
        return self._of_operator("Input type", list[str], [])

    def _of_operator(self, argument: str, kind: type[T], absent: T) -> T:
        if operator := next(self.operators(), None):
            with suppress(msgspec.ValidationError):
                return msgspec.convert(operator.arguments().get(argument), kind)
        return absent


def is_users_frame(name: str, libraries: Collection[str] | None = None) -> bool:
    frame = FRAME.fullmatch(name)
    return frame is not None and is_users_file(frame["file"], libraries)
