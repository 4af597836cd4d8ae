"""Turns raw frames into the record's stacks, and tells the user's code from libraries."""

import dis
import linecache
import os
import sys
import sysconfig
from pathlib import Path
from types import CodeType, ModuleType

from ...store.schema import NATIVE, OPERATOR, UNNAMED, Frame, Stack
from ...text import storable
from .thread import RawFrame

MOST_FRAMES = 64
_MOST_KNOWN = 20_000
_LONGEST_LINE = 200
_PACKAGE = __name__.partition(".")[0]
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = {"site-packages", "dist-packages"}
# Libraries also when they run from a checkout.
_LIBRARIES = {"torch", "composer", "lightning", "pytorch_lightning", "ignite", "fastai", "transformers"}

_CALLS = {
    "CALL",
    "PRECALL",
    "CALL_KW",
    "CALL_FUNCTION_EX",
    "CALL_FUNCTION",
    "CALL_FUNCTION_KW",
    "CALL_METHOD",
}
_OPERATORS = ("BINARY_", "INPLACE_", "UNARY_", "COMPARE_OP", "STORE_SUBSCR", "STORE_SLICE")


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
            self._leaves[key] = _leaf(frames[0], *raw[0])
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


def _leaf(frame: Frame, code: CodeType, offset: int, names: dict[str, object]) -> tuple[Frame, ...]:
    """Gives the innermost frame, and beneath it the native call that its instruction makes."""
    instructions = [one for one in dis.get_instructions(code) if one.offset <= offset]
    operation = instructions[-1].opname if instructions else "RESUME"
    if operation == "RESUME" and not (instructions and instructions[-1].arg):
        return ()  # the function has not begun, so the time was its caller's
    if operation.startswith(_OPERATORS):  # Python hands over the GIL here only from inside native code
        return frame, Frame(NATIVE, 0, OPERATOR, "")
    if operation in _CALLS:
        name, package = _callee(instructions, names)
        return frame, Frame(NATIVE, 0, storable(name), storable(package))
    return (frame,)


def _callee(instructions: list[dis.Instruction], names: dict[str, object]) -> tuple[str, str]:
    """Names what the last instruction calls, such as `numpy.sort` or `.item`, and its package if known."""
    start = _start(instructions[-1])
    if start is None:  # Python 3.10
        return UNNAMED, ""
    # The parts of `a.b.c(...)` all start where the call does, and its arguments start later.
    chain: list[str] = []
    is_global = False
    for one in instructions[:-1]:
        if _start(one) != start or one.opname in ("PRECALL", "PUSH_NULL", "KW_NAMES", "EXTENDED_ARG"):
            continue
        if one.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            chain, is_global = [one.argval], True
        elif one.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(one.argval)
        elif one.opname.startswith(("CALL", "BINARY", "LOAD_FAST", "LOAD_DEREF")):
            chain, is_global = [], False
    if not chain:
        return UNNAMED, ""
    root = names.get(chain[0]) if is_global else None
    if type(root) is ModuleType:
        return ".".join([root.__name__, *chain[1:]]), root.__name__.partition(".")[0]
    if is_global and len(chain) == 1:
        if chain[0] not in names:
            return chain[0], "builtins"
        is_native = type(root) is type(len)  # any other object's attributes may run the user's code
        return chain[0], ((is_native and root.__module__) or "").partition(".")[0]
    return f".{chain[-1]}", ""


def _start(instruction: dis.Instruction) -> tuple[int, int] | None:
    positions = getattr(instruction, "positions", None)
    return (
        (positions.lineno, positions.col_offset) if positions and positions.col_offset is not None else None
    )
