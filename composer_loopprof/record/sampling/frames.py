"""Turns raw frames into the record's stacks."""

import zlib
from types import CodeType
from typing import NamedTuple

from ...calls import RawFrame, line_at
from ...store.schema import Frame, Stack
from ...text import storable, valid_unicode
from ...whose_code import OUR_PACKAGE, package_of
from .native_calls import leaf_frames

MOST_FRAMES = 64
_MOST_KNOWN = 20_000
_TELL = ("GlobalPatches.tell", "tell")  # Python 3.10 has no qualified names


class CodeId(NamedTuple):
    """Recognizes a function in any process, and in a file that has been edited elsewhere."""

    first_line: int
    checksum: int


class StackReader:
    """Remembers each instruction that it has seen, so that a sample costs a few look-ups."""

    def __init__(self) -> None:
        # By the code's identity, and the code is kept so that no other takes its address.
        self._frames: dict[tuple[int, int], tuple[CodeType, Frame]] = {}
        self._leaves: dict[tuple[int, int], tuple[Frame, ...]] = {}
        self._code_ids: dict[Frame, CodeId] = {}

    def stack(self, raw: list[RawFrame]) -> Stack:
        """Gives the stack without the profiler's frames. It is empty if the profiler itself was running."""
        if len(self._frames) > _MOST_KNOWN:
            self._frames, self._leaves, self._code_ids = {}, {}, {}
        frames = self.frames(raw)
        # Beneath `GlobalPatches.tell`, even torch's functions work for us.
        ours = [frame for frame in frames if frame.package == OUR_PACKAGE]
        if not frames or frames[0] in ours or any(frame.function in _TELL for frame in ours):
            return ()
        key = (id(raw[0][0]), raw[0][1])
        if key not in self._leaves:
            self._leaves[key] = leaf_frames(frames[0], *raw[0])
        outer = [frame for frame in reversed(frames[1:]) if frame.package != OUR_PACKAGE]
        return _shortened((*outer, *self._leaves[key]))

    def frames(self, raw: list[RawFrame]) -> list[Frame]:
        return [self._frame(*one) for one in raw]

    def users_code(self, stack: Stack) -> list[tuple[Frame, CodeId]]:
        """Gives the user's frames in the latest stack, each with the code that it runs."""
        return [(frame, self._code_ids[frame]) for frame in stack if frame.line and not frame.package]

    def _frame(self, code: CodeType, offset: int, names: dict[str, object]) -> Frame:
        key = (id(code), offset)
        if key not in self._frames:
            line = line_at(code, offset) or code.co_firstlineno
            function = storable(getattr(code, "co_qualname", code.co_name).replace(".<locals>", ""))
            package = storable(package_of(code.co_filename, str(names.get("__name__") or "")))
            frame = Frame(valid_unicode(code.co_filename), line, function, package)
            self._frames[key] = (code, frame)
            if not package:
                self._code_ids[frame] = code_id(code)
        return self._frames[key][1]


def code_id(code: CodeType) -> CodeId:
    return CodeId(code.co_firstlineno, zlib.crc32(_content(code).encode()))


def _content(code: CodeType) -> str:
    """Spells out a function, with its comprehensions and lambdas. Its lines count from its first."""
    constants = [
        (one.co_name.startswith("<") and _content(one)) if isinstance(one, CodeType) else one
        for one in code.co_consts
    ]
    constants = [sorted(map(repr, one)) if isinstance(one, frozenset) else one for one in constants]
    return repr((code.co_name, code.co_code, code.co_linetable, code.co_names, code.co_varnames, constants))


def _shortened(stack: Stack) -> Stack:
    """Cuts the middle out of a deep stack, but keeps the user's deepest line and what that calls."""
    if len(stack) <= MOST_FRAMES:
        return stack
    own = max((at for at, frame in enumerate(stack) if not frame.package), default=0)
    inner = len(stack) - MOST_FRAMES // 2
    return tuple(
        f for at, f in enumerate(stack) if at < MOST_FRAMES // 2 - 2 or at >= inner or 0 <= at - own < 2
    )
