"""Two runs side by side, as one page with no scripts."""

import re
from pathlib import Path

from jinja2 import Template

from ..analysis.compare import Comparison
from ..analysis.compare.series import judged
from ..text import printable
from . import comparison as text

_CODE = re.compile(r"`([^`]+)`")
_BEFORE_UNIT = re.compile(r"(?<=\d) (?=(?:us|ms|s|min|h|[kMGT]?B)\b)")


def render_page(comparison: Comparison, titles: dict[str, str]) -> str:
    """`titles` has each finding's title by its evidence."""
    source = Path(__file__).with_name("comparison_page.html").read_text(encoding="utf-8")
    template = Template(source, autoescape=True, finalize=lambda value: printable(str(value)))
    return template.render(comparison=comparison, titles=titles, text=text, judged=judged, pieces=_pieces)


def _pieces(sentence: str) -> list[str]:
    """Splits a sentence into prose and code by turns. The prose gets arrows, and keeps units with numbers."""
    return [
        piece if at % 2 else _BEFORE_UNIT.sub("\N{NO-BREAK SPACE}", piece.replace(" -> ", " → "))
        for at, piece in enumerate(_CODE.split(sentence))
    ]
