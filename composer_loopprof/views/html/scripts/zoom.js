// One way to zoom and pan, for all charts.

const ZOOM_HELP = "Drag to zoom, or Ctrl+scroll. Shift+scroll pans. Double-click shows all.";

// The visible part of an axis that runs from 0 to `length`. Several charts may share one.
function zoomable(narrowest) {
  const ranges = new Map();
  const zoom = {
    key: null,
    min: 0,
    max: 1,
    length: 1,
    listeners: [],
    isWhole: () => zoom.min === 0 && zoom.max === zoom.length,
    set(min, max) {
      const width = Math.min(zoom.length, Math.max(narrowest, max - min));
      zoom.min = Math.max(0, Math.min(zoom.length - width, (min + max - width) / 2));
      zoom.max = width === zoom.length ? width : zoom.min + width;
      ranges.set(zoom.key, zoom.isWhole() ? null : [zoom.min, zoom.max]);
      reset.setAttribute("aria-disabled", zoom.isWhole()); // a disabled button would lose the focus
      zoom.listeners.forEach((listener) => listener());
    },
    // Each key has its own range. As a live run grows, a range that is all of it grows too.
    resize(length, key) {
      Object.assign(zoom, { length, key });
      zoom.set(...(ranges.get(key) ?? [0, length]));
    },
    reveal(from, to) {
      const half = (zoom.max - zoom.min) / 2;
      if (to <= zoom.min || from >= zoom.max) zoom.set(from - half, from + half);
    },
    scale(factor, around = (zoom.min + zoom.max) / 2) {
      zoom.set(around - (around - zoom.min) * factor, around + (zoom.max - around) * factor);
    },
    pan(share) {
      const distance = share * (zoom.max - zoom.min);
      zoom.set(zoom.min + distance, zoom.max + distance);
    },
    reset: () => zoom.set(0, zoom.length),
  };
  const reset = button("Show all", zoom.reset);
  const move = (sign, name, action) => button(sign, action, { "aria-label": name, title: name });
  zoom.controls = el(
    "div.segments",
    { role: "group", "aria-label": "Zoom", title: ZOOM_HELP },
    move("‹", "Pan left", () => zoom.pan(-0.4)),
    move("›", "Pan right", () => zoom.pan(0.4)),
    move("−", "Zoom out", () => zoom.scale(2)),
    move("+", "Zoom in", () => zoom.scale(0.5)),
    reset,
  );
  return zoom;
}
