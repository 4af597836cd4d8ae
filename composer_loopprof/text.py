"""Numbers and users' names as text."""

import difflib
import re
from collections.abc import Iterable

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def storable(name: object) -> str:
    """A user's name as valid Unicode; undecodable bytes become escapes."""
    return str(name).encode("utf-8", "backslashreplace").decode("utf-8")


def printable(text: object) -> str:
    """Text that stays on one line and cannot steer a terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], storable(text))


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
    prefixes = ("", "k", "M", "G", "T", "P")
    power = min(len(prefixes) - 1, sum(amount >= 999.5 * 1000**step for step in range(len(prefixes))))
    return f"{float(f'{amount / 1000**power:.3g}'):g} {prefixes[power]}FLOP"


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


def suggestion(wrong: object, choices: Iterable[str]) -> str:
    """The end of an error message: the nearest choice, or else all of them."""
    known = sorted(choices)
    if nearest := difflib.get_close_matches(str(wrong), known, n=1):
        return f"did you mean `{nearest[0]}`?"
    return f"choose from {', '.join(known[:30])}{', ...' if len(known) > 30 else ''}"
