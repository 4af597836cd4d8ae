"""Turns raw frames into the record's stacks, and tells the user's code from libraries."""

import linecache
import os
import sys
import sysconfig
from functools import lru_cache
from pathlib import Path
from types import CodeType

from ...store.schema import Frame, Stack
from ...text import storable
from .native_calls import leaf_frames
from .thread import RawFrame

MOST_FRAMES = 64
_MOST_KNOWN = 20_000
_LONGEST_LINE = 200
_PACKAGE = __name__.partition(".")[0]
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = {"site-packages", "dist-packages"}
# Libraries also when they run from a checkout.
_LIBRARIES = {"torch", "composer", "lightning", "pytorch_lightning", "ignite", "fastai", "transformers"}


class StackReader:
    """Remembers each instruction that it has seen, so that a sample costs a few look-ups."""

    def __init__(self) -> None:
        # By the code's identity, and the code is kept so that no other takes its address.
        self._frames: dict[tuple[int, int], tuple[CodeType, Frame]] = {}
        self._leaves: dict[tuple[int, int], tuple[Frame, ...]] = {}

    def stack(self, raw: list[RawFrame]) -> Stack:
        """Gives the stack without the profiler's frames. It is empty if the profiler itself was running."""
        if len(self._frames) > _MOST_KNOWN:
            self._frames, self._leaves = {}, {}
        frames = [self._frame(*one) for one in raw]
        if not frames or frames[0].package == _PACKAGE:
            return ()
        key = (id(raw[0][0]), raw[0][1])
        if key not in self._leaves:
            self._leaves[key] = leaf_frames(frames[0], *raw[0])
        outer = [frame for frame in reversed(frames[1:]) if frame.package != _PACKAGE]
        return _shortened((*outer, *self._leaves[key]))

    def _frame(self, code: CodeType, offset: int, names: dict[str, object]) -> Frame:
        key = (id(code), offset)
        if key not in self._frames:
            lines = (line for start, end, line in code.co_lines() if start <= offset < end)
            line = next(lines, None) or code.co_firstlineno
            function = storable(getattr(code, "co_qualname", code.co_name).replace(".<locals>", ""))
            package = _package(code.co_filename, str(names.get("__name__") or ""))
            self._frames[key] = (code, Frame(storable(code.co_filename), line, function, package))
        return self._frames[key][1]


def source_of(frame: Frame) -> str:
    """Reads a frame's line of source. It may touch storage that hangs."""
    return storable(linecache.getline(frame.file, frame.line).strip()[:_LONGEST_LINE])


@lru_cache(_MOST_KNOWN)
def _package(file: str, module: str) -> str:
    """Names the library that a file belongs to. The user's own code has no name."""
    package = storable(module.partition(".")[0])
    if package == _PACKAGE or package in _LIBRARIES:
        return package
    if _INSTALLED.intersection(Path(file).parts):
        main = getattr(sys.modules.get("__main__"), "__package__", None) or ""
        is_the_job = module in ("__main__", "__mp_main__") or package == main.partition(".")[0]
        return "" if is_the_job else package or "library"
    if file.startswith("<eval_with_key>") or "torchinductor" in file:  # written by torch.fx or the compiler
        return "torch"
    is_generated = file.startswith("<") and module not in ("__main__", "__mp_main__")
    if is_generated or file.startswith(_STANDARD_LIBRARY):
        return package or "python"
    return ""


def _shortened(stack: Stack) -> Stack:
    """Cuts the middle out of a deep stack, but keeps the user's deepest line and what that calls."""
    if len(stack) <= MOST_FRAMES:
        return stack
    own = max((at for at, frame in enumerate(stack) if not frame.package), default=0)
    inner = len(stack) - MOST_FRAMES // 2
    return tuple(
        f for at, f in enumerate(stack) if at < MOST_FRAMES // 2 - 2 or at >= inner or 0 <= at - own < 2
    )
