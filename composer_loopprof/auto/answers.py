"""Follows a call's result through the script's variables, to tell whether training learns from it.

The bytecode is read from top to bottom, with no regard for branches. A result that goes into an attribute, or
round a loop, is lost from sight.
"""

import dis
import re
from collections.abc import Iterator
from functools import lru_cache

from .functions import Sign
from .places import Call, Place

_VARIABLE = re.compile("(LOAD|STORE)_(?:FAST|NAME|GLOBAL|DEREF|CLOSURE|CONST)")
_ENDS_A_STATEMENT = ("STORE_", "POP_", "RETURN_")


@lru_cache(1_000)
def is_trained_on(place: Place) -> bool:
    """Tells whether the result of the call at this place reaches a backward pass."""
    for call in reversed(place.calls):
        statements = {one.offset: one.opname for one in _statements_with_result(call)}
        if any(sign is Sign.BACKWARD and offset in statements for offset, sign in call.function.signs):
            return True
        if "RETURN_VALUE" not in statements.values():
            break
    return False


def _statements_with_result(call: Call) -> Iterator[dis.Instruction]:
    """Gives the last instruction of each statement that uses the result, or something made from it."""
    holders: set[object] = set()
    uses_it, has_ended, loaded, collection = True, False, None, None
    for one in dis.get_instructions(call.function.code):
        if one.offset <= call.offset:
            continue
        # Python 3.13 joins some instructions, which then have two names.
        kinds = _VARIABLE.findall(one.opname)
        for kind, name in zip(kinds, one.argval if len(kinds) > 1 else [one.argval], strict=False):
            if kind == "STORE":
                (holders.add if uses_it else holders.discard)(name)
                has_ended = True
                if uses_it:
                    yield one
                continue
            if has_ended:
                uses_it, has_ended, collection = False, False, None
            loaded = None if "CONST" in one.opname else name
            uses_it = uses_it or loaded in holders
        if one.opname in ("LOAD_METHOD", "LOAD_ATTR") and one.argval in ("append", "extend"):
            collection = loaded
        elif not kinds and one.opname.startswith(_ENDS_A_STATEMENT):
            has_ended = True
            if uses_it and one.opname != "RETURN_CONST":
                holders.update([collection] if collection else [])
                yield one
