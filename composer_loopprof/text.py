"""Numbers and users' names as text."""

import difflib
import re
from collections.abc import Iterable

from .masking import masked_name

# What Python calls the code outside any function.
TOP_LEVEL = "<module>"

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
# How torch.profiler names a module: by its class and a number.
_TORCHS_MODULE = re.compile(r"([A-Z]\w*)_\d+")


def valid_unicode(text: object) -> str:
    """Text in which undecodable bytes have become escapes."""
    return str(text).encode("utf-8", "backslashreplace").decode("utf-8")


def storable(name: object) -> str:
    """A user's name or path as a record or a report may hold it: valid Unicode, with credentials masked."""
    return masked_name(valid_unicode(name))


def printable(text: object) -> str:
    """Text that stays on one line and cannot steer a terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], valid_unicode(text))


def duration(seconds: float) -> str:
    """Three significant digits, with a unit."""
    for limit, scale, unit in (
        (999.5e-6, 1e6, "us"),
        (0.9995, 1e3, "ms"),
        (599.5, 1, "s"),
        (35970, 1 / 60, "min"),
    ):
        if abs(seconds) < limit:
            return f"{float(f'{seconds * scale:.3g}'):g} {unit}"
    return f"{seconds / 3600:.1f} h"


def flops(amount: float) -> str:
    """Three significant digits, with a unit such as GFLOP."""
    return _with_prefix(amount, "FLOP")


def _with_prefix(amount: float, unit: str) -> str:
    prefixes = ("", "k", "M", "G", "T", "P")
    power = min(len(prefixes) - 1, sum(amount >= 999.5 * 1000**step for step in range(len(prefixes))))
    return f"{float(f'{amount / 1000**power:.3g}'):g} {prefixes[power]}{unit}"


def size(amount: float) -> str:
    """Bytes, in three significant digits with a unit such as GB."""
    return _with_prefix(amount, "B")


def counted(number: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith(("ch", "ss")) else "s")
    return f"{number:,} {noun if number == 1 else plural}"


def ranges(numbers: Iterable[int]) -> str:
    """`0-3, 7` for 0, 1, 2, 3, 7."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def without_numbers(module: str) -> str:
    """`blocks.*.mlp` for `blocks.3.mlp`, and `Linear` for `Linear_3`: the name that like layers share."""
    return torchs[1] if (torchs := _TORCHS_MODULE.fullmatch(module)) else _LAYER_NUMBER.sub("*", module)


def module_name(module: str) -> str:
    """A module as a sentence names it. The layers of a Sequential have nothing but numbers."""
    if not module.strip("*."):
        return module and "the model's layers"
    if module.isdigit():
        return f"layer {module}"
    return f"the layers of {module.rstrip('*.')}" if module.endswith(".*") else module


def phase_name(phase: str) -> str:
    """A part of a step as a sentence names it. Alone, `other` would read as an ordinary word."""
    return f"the phase {phase}" if phase.split(" ")[0] == "other" else phase


def line_name(file: str, line: int, function: str) -> str:
    """`train.py:9 in log`, or only `train.py:9` for a line outside any function."""
    return f"{file}:{line}" if function == TOP_LEVEL else f"{file}:{line} in {function}"


def call_name(call: str) -> str:
    """`the method pow()` for `.pow`, which is all that a stack sample knows of a compiled method."""
    return f"the method {call[1:]}()" if call.startswith(".") else call


def suggestion(wrong: object, choices: Iterable[str]) -> str:
    """The end of an error message: the nearest choice, or else all of them."""
    known = sorted(choices)
    if nearest := difflib.get_close_matches(str(wrong), known, n=1):
        return f"did you mean `{nearest[0]}`?"
    return f"choose from {', '.join(known[:30])}{', ...' if len(known) > 30 else ''}"
