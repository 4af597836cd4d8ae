"""The page's markup, with its styles and scripts inline."""

from functools import cache
from pathlib import Path

from jinja2 import Template

_HERE = Path(__file__).parent
_LIBRARIES = ("uplot/uPlot.iife.min.js", "d3/d3.min.js", "d3-flame-graph/d3-flamegraph.umd.min.js")
_STYLES = ("vendor/uplot/uPlot.min.css", "page.css")


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8")


@cache
def scripts() -> list[str]:
    """Each library under its licence, then our files. They share one scope, and `start` runs last."""
    libraries = [_HERE / "vendor" / name for name in _LIBRARIES]
    own = "\n".join(map(_text, sorted((_HERE / "scripts").glob("*.js"))))
    return [
        *(f"/*\n{_text(path.with_name('LICENSE'))}*/\n{_text(path)}" for path in libraries),
        f'(() => {{\n"use strict";\n{own}\nstart();\n}})();',
    ]


def document(title: str, text: str = "", parts: dict[str, str] | None = None) -> str:
    """`text` shows where scripts cannot run. Without `parts`, the scripts fetch their data from the tab."""
    template = Template(_text(_HERE / "page.html"), autoescape=True)
    styles = [_text(_HERE / name) for name in _STYLES]
    return template.render(title=title, text=text, parts=parts or {}, styles=styles, scripts=scripts())
