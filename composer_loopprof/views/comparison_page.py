"""Two runs side by side, as one page with no scripts."""

from pathlib import Path

from jinja2 import Template

from ..analysis.compare import Comparison, judged
from ..text import printable
from . import comparison as text


def render_page(comparison: Comparison) -> str:
    source = Path(__file__).with_name("comparison_page.html").read_text(encoding="utf-8")
    template = Template(source, autoescape=True, finalize=lambda value: printable(str(value)))
    return template.render(comparison=comparison, text=text, judged=judged)
