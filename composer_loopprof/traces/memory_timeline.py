"""The memory timeline's page. Drawn here because torch's own drawing needs matplotlib and a GPU."""

from pathlib import Path

import msgspec

from ..store.names import staged

# In the order of torch's export, after one leading zero.
_CATEGORIES = {
    "parameters": "#3b6fb6",
    "optimizer state": "#d9a21b",
    "inputs": "#444b54",
    "temporaries": "#9467bd",
    "activations": "#d1495b",
    "gradients": "#2a9d8f",
    "autograd details": "#8ab6e8",
    "unknown": "#a8adb4",
}
_WIDTH, _HEIGHT = 1000, 400


def write_memory_timeline(path: Path, export: Path) -> None:
    times, sizes = msgspec.json.decode(export.read_bytes(), type=tuple[list[float], list[list[float]]])
    peak = max(map(sum, sizes), default=0)
    length = times[-1] - times[0] if times else 0
    # One sample for each column of pixels, the fullest, so that no peak is lost.
    columns: dict[int, list[float]] = {}
    for time, sample in zip(times, sizes, strict=True):
        x = round((time - times[0]) / (length or 1) * _WIDTH)
        columns[x] = max(columns.get(x, []), sample[1:], key=sum)
    areas = []
    for layer, color in reversed(list(enumerate(_CATEGORIES.values(), start=1))):
        outline = "".join(
            f"H{x}V{_HEIGHT * (1 - sum(sample[:layer]) / (peak or 1)):.1f}" for x, sample in columns.items()
        )
        areas.append(f'<path fill="{color}" d="M0 {_HEIGHT}{outline}V{_HEIGHT}Z"/>')
    legend = " ".join(
        f'<span style="color:{color}">&#9632;</span> {name}' for name, color in _CATEGORIES.items()
    )
    with staged(path) as temporary:
        temporary.write_text(
            '<!doctype html><html><meta charset="utf-8"><title>Memory timeline</title>'
            '<body style="font-family:system-ui;margin:2em"><h1>Memory timeline</h1>'
            f"<p>Height: 0 to the peak of {peak / 1e6:,.3f} MB. Width: {length / 1000:,.1f} ms.</p>"
            f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" style="border:1px solid #ccc">{"".join(areas)}</svg>'
            f"<p>{legend}</p></body></html>"
        )
