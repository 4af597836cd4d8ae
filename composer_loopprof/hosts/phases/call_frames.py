"""Following the job's running calls without keeping their frames, which hold its tensors and models."""

from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from ...calls import stack_from, variables_of
from ...record.signals import when_released
from ...record.timeline import Span


class FrameId(NamedTuple):
    """Tells a frame from the others on a stack. Once it is freed, a new call of its code may get its id."""

    frame: int
    code: int

    @classmethod
    def of(cls, frame: FrameType) -> "FrameId":
        return cls(id(frame), id(frame.f_code))

    def is_on_stack(self, innermost: FrameType | None) -> bool:
        return any(self == (id(frame), id(frame.f_code)) for frame in stack_from(innermost))


@dataclass(eq=False)
class Call:
    """The outermost running call of a module or a compiled function."""

    span: Span | None  # None if it is not timed
    frame: FrameId  # whose end is the call's
    methods: tuple[FrameId, ...] = ()  # of the model, that were running when its first layer was called
    is_compiled: bool = False


def when_freed(frame: FrameType, callback: Callable[[], object]) -> None:
    """Calls back when a running call returns, or once the exception that ended it has been dropped.

    A hook or a wrapper would have to go on the job's model or class, and would show in its copies and
    signatures. The slot for a debugger's function is the one place where a frame holds an object for us.
    """
    frame.f_trace = _FinalizerInFrame(frame.f_trace, when_released(callback))


class _FinalizerInFrame:
    """Lives as long as its frame, and passes a debugger's events on."""

    __slots__ = ("_finalizer", "_trace")

    def __init__(self, trace: Any, finalizer: object) -> None:
        self._trace, self._finalizer = trace, finalizer

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._trace:
            self._trace = self._trace(frame, event, argument) or self._trace


def self_of(frame: FrameType) -> Any:
    """Returns the `self` of a running method."""
    return variables_of(frame).get("self")
