"""The page that `torch_prof_memory_filename` asks for: memory through a cycle's fullest step."""

from pathlib import Path

import numpy as np

from ..memory.allocations import chart_of
from ..store.names import staged
from ..text import size
from .allocations import StepMemory

_STANDING = "held throughout"
_COLOURS = {
    _STANDING: "#444b54",
    "parameters": "#3b6fb6",
    "gradients": "#2a9d8f",
    "optimizer": "#d9a21b",
    "activations": "#d1495b",
    "other": "#a8adb4",
}
_WIDTH, _HEIGHT = 1000, 400
_ON_A_CPU = "A CPU's trace lacks what is held throughout, such as the weights. The report adds them."


def write_memory_timeline(path: Path, memory: StepMemory) -> None:
    moments, parts = chart_of(memory.allocations, _WIDTH)
    layers = {_STANDING: np.full(len(moments), memory.standing_bytes or 0), **parts}
    tops = dict(zip(layers, np.cumsum(list(layers.values()), axis=0), strict=True))
    peak, width = int(np.max(list(tops.values()))), _WIDTH / len(moments)
    areas, legend = [], []
    for name in (name for name in reversed(layers) if layers[name].any()):
        heights = _HEIGHT * (1 - tops[name] / peak)
        outline = "".join(f"V{y:.1f}h{width:.3f}" for y in heights)
        areas.append(f'<path fill="{_COLOURS[name]}" d="M0 {_HEIGHT}{outline}V{_HEIGHT}Z"/>')
        legend.append(f'<span style="color:{_COLOURS[name]}">&#9632;</span> {name}')
    with staged(path) as temporary:
        temporary.write_text(
            '<!doctype html><html><meta charset="utf-8"><title>Memory timeline</title>'
            '<body style="font-family:system-ui;margin:2em"><h1>Memory timeline</h1>'
            f"<p>The fullest step, in the order of its allocations. The peak is {size(peak)}.</p>"
            f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" style="border:1px solid #ccc">{"".join(areas)}</svg>'
            f"<p>{' '.join(legend)}</p><p>{_ON_A_CPU * (memory.standing_bytes is None)}</p></body></html>"
        )
