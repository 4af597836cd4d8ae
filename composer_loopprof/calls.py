"""Stacks and exceptions, read without keeping their frames, which hold the job's tensors and models."""

import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

# A code object, the offset of its running instruction, and its globals.
RawFrame = tuple[CodeType, int, dict[str, Any]]


class Exit(SystemExit):
    """Stands for a SystemExit that Python has disposed of, or for the exception that it answered."""

    def __init__(self, code: object, type_name: str, calls: list[RawFrame]) -> None:
        super().__init__(code)
        self.type_name, self.calls = type_name, calls


def stack_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Returns a copy of a running call's variables."""
    variables = frame.f_locals
    copy = dict(variables)
    # Before Python 3.13 a function's frame keeps this dict, with every tensor that it has just now.
    is_only_the_frames = type(variables) is dict and sys.getrefcount(variables) <= 3
    if is_only_the_frames and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.gettrace() is None:
        variables.clear()
    return copy


def calls_from(innermost: FrameType) -> list[RawFrame]:
    """Returns a running stack, outermost call first."""
    return [(frame.f_code, frame.f_lasti, frame.f_globals) for frame in stack_from(innermost)][::-1]


def calls_left_by(error: BaseException) -> list[RawFrame]:
    """Returns the calls that an exception has left, outermost first."""
    if isinstance(error, Exit):
        return error.calls
    calls, entry = [], error.__traceback__
    while entry:
        calls.append((entry.tb_frame.f_code, entry.tb_lasti, entry.tb_frame.f_globals))
        entry = entry.tb_next
    return calls


def line_at(code: CodeType, offset: int) -> int | None:
    return next((line for start, end, line in code.co_lines() if start <= offset < end), None)


def is_clean_exit(error: BaseException | None) -> bool:
    return isinstance(error, SystemExit) and error.code in (None, 0)


def cause_of(error: BaseException) -> BaseException:
    """Looks behind the `sys.exit` with which a handler answers an exception, as Lightning's does Ctrl-C."""
    is_answer = isinstance(error, SystemExit) and not is_clean_exit(error)
    return error.__context__ if is_answer and error.__context__ is not None else error
