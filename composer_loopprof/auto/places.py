"""Where a script is: its stack of calls, the loops around them, and which of two places comes first."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from types import CodeType, FrameType
from typing import NamedTuple

from ..calls import line_at, stack_from
from ..whose_code import OUR_PACKAGE
from .functions import Function, Sign

_MOST_KNOWN = 2_000


class Call(NamedTuple):
    function: Function
    offset: int


class ScriptLoop(NamedTuple):
    """A `for` or `while` in a function that was reached through these calls."""

    callers: tuple[Call, ...]
    function: Function
    body: range

    @property
    def depth(self) -> tuple[int, int]:
        """Orders the loops around one place, outermost first."""
        return len(self.callers), -len(self.body)

    @property
    def in_code(self) -> tuple[Function, range]:
        """Is the same however its function was reached."""
        return self.function, self.body

    def holds(self, other: "ScriptLoop") -> bool:
        """Tells whether a loop in a function of the same stack is this one, or lies in it."""
        if other.callers != self.callers:
            return len(other.callers) > len(self.callers)
        return other.body.start in self.body and other.body.stop <= self.body.stop

    def __str__(self) -> str:
        code = self.function.code
        return f"{PurePath(code.co_filename).name}:{line_at(code, self.body.start)}"


@dataclass(frozen=True, eq=False)
class Place:
    """A stack without torch's frames and ours, outermost call first."""

    calls: tuple[Call, ...]

    @cached_property
    def loops(self) -> list[ScriptLoop]:
        """The loops around it, innermost first."""
        return [
            ScriptLoop(self.calls[:at], function, body)
            for at, (function, offset) in reversed(list(enumerate(self.calls)))
            for body in function.loops
            if offset in body
        ]

    def loop_with(self, other: "Place") -> ScriptLoop | None:
        """Returns the innermost loop around both places."""
        return next((loop for loop in self.loops if loop in other.loops), None)

    def is_after(self, other: "Place") -> bool:
        """Tells whether the script gets from the other place to this one without going round a loop."""
        for mine, theirs in zip(self.calls, other.calls, strict=False):
            if mine != theirs:
                return mine.function is not theirs.function or mine.offset > theirs.offset
        return False

    @cached_property
    def signs_ahead(self) -> list[tuple[Sign, ScriptLoop | None]]:
        """The signs from here to the end of the outermost loop, each with the innermost loop around it."""
        return list(self._signs_ahead(self.loops[-1])) if self.loops else []

    def _signs_ahead(self, outermost: ScriptLoop) -> Iterator[tuple[Sign, ScriptLoop | None]]:
        for at in reversed(range(len(outermost.callers), len(self.calls))):
            callers, (function, here) = self.calls[:at], self.calls[at]
            for offset, sign in function.signs:
                there = Place((*callers, Call(function, offset)))
                if offset > here and outermost in there.loops:
                    yield sign, there.loops[0]


class Places:
    """Gives the same `Place` each time that the script is at it, so what was worked out stays known."""

    def __init__(self) -> None:
        # Both go by the identity of code objects, which are slow to hash, and hold them so that it lasts.
        self._places: dict[tuple[int, ...], tuple[Place, list[CodeType]]] = {}
        self._functions: dict[int, Function] = {}
        self._by_calls: dict[tuple[Call, ...], Place] = {}

    def here(self) -> Place:
        frame: FrameType | None = sys._getframe(1)
        key: list[int] = []
        while frame:
            key += id(frame.f_code), frame.f_lasti
            frame = frame.f_back
        return (self._places.get(tuple(key)) or self._add(tuple(key), sys._getframe(1)))[0]

    def _add(self, key: tuple[int, ...], innermost: FrameType) -> tuple[Place, list[CodeType]]:
        if len(self._places) >= _MOST_KNOWN:
            self._places, self._functions, self._by_calls = {}, {}, {}
        calls: list[Call] = []
        frames = list(stack_from(innermost))
        for frame in reversed(frames):
            module = str(frame.f_globals.get("__name__"))
            if module.startswith(("multiprocessing.", "concurrent.futures.")):
                calls = []  # the loops so far are the parent's, or the pool's
            elif module.partition(".")[0] not in ("torch", OUR_PACKAGE):
                function = self._functions.setdefault(id(frame.f_code), Function(frame.f_code, module))
                calls.append(Call(function, function.instruction_at(frame.f_lasti)))
        place = self._by_calls.setdefault(tuple(calls), Place(tuple(calls)))
        return self._places.setdefault(key, (place, [frame.f_code for frame in frames]))
