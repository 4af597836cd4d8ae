"""Naming the compiled code that a sampled instruction calls, which has no frame of its own.

It decodes only that call's instructions. `dis` would hold the GIL for milliseconds on a long function.
"""

import sys
from collections.abc import Iterator
from dis import opname
from itertools import islice
from types import CodeType, ModuleType

from ...store.schema import NATIVE, OPERATOR, UNNAMED, Frame
from ...text import storable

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
# How many of the argument's low bits are flags. The rest is an index into the code's names.
_FLAG_BITS = {"LOAD_GLOBAL": 1, "LOAD_ATTR": 1 if sys.version_info >= (3, 12) else 0}
_INSTRUCTION_BYTES = 2


def leaf_frames(frame: Frame, code: CodeType, offset: int, names: dict[str, object]) -> tuple[Frame, ...]:
    """Gives the innermost frame, and beneath it the native call that its instruction makes."""
    bytecode = code.co_code
    while offset > 0 and opname[bytecode[offset]] == "CACHE":  # it belongs to the instruction before
        offset -= _INSTRUCTION_BYTES
    operation = opname[bytecode[offset]]
    if offset < 0 or (operation == "RESUME" and not bytecode[offset + 1]):
        return ()  # the function has not begun, so the time was its caller's
    if operation.startswith(_OPERATORS):  # Python hands over the GIL here only from inside native code
        return frame, Frame(NATIVE, 0, OPERATOR, "")
    if operation in _CALLS:
        name, package = _callee(code, offset, names)
        return frame, Frame(NATIVE, 0, storable(name), storable(package))
    return (frame,)


def _callee(code: CodeType, offset: int, names: dict[str, object]) -> tuple[str, str]:
    """Names what an instruction calls, such as `numpy.sort` or `.item`, and its package if known."""
    chain: list[str] = []
    is_global = False
    for operation, argument in _parts_of_call(code, offset):
        name_index = argument >> _FLAG_BITS.get(operation, 0)
        if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
            chain, is_global = [code.co_names[name_index]], True
        elif operation in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(code.co_names[name_index])
        elif operation.startswith(("CALL", "BINARY", "LOAD_FAST", "LOAD_DEREF")):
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


def _parts_of_call(code: CodeType, offset: int) -> Iterator[tuple[str, int]]:
    """Yields the operations of `a.b.c(...)` with their arguments. They all start where the call does."""
    if not hasattr(code, "co_positions"):  # Python 3.10
        return
    bytecode, count = code.co_code, offset // _INSTRUCTION_BYTES + 1
    *starts, call_start = [(line, column) for line, _, column, _ in islice(code.co_positions(), count)]
    for index, start in enumerate(starts):
        if start == call_start and None not in start:
            at = index * _INSTRUCTION_BYTES
            is_extended = at > 0 and opname[bytecode[at - 2]] == "EXTENDED_ARG"
            yield opname[bytecode[at]], bytecode[at + 1] + (bytecode[at - 1] << 8 if is_extended else 0)
