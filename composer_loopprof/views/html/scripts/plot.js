// What all charts share: a uPlot frame, and one way to zoom and pan.

const AXIS_WIDTH = 62;
const FONT = getComputedStyle(document.body).fontFamily;
const ZOOM_HELP = "Drag to zoom, or Ctrl+scroll. Shift+scroll pans. Double-click shows all.";

// The visible part of an axis that runs from 0 to `length`. Several charts may share one.
function zoomable(narrowest) {
  const zoom = {
    min: 0,
    max: 1,
    length: 1,
    listeners: [],
    isWhole: () => zoom.min === 0 && zoom.max === zoom.length,
    set(min, max) {
      const width = Math.min(zoom.length, Math.max(narrowest, max - min));
      zoom.min = Math.max(0, Math.min(zoom.length - width, (min + max - width) / 2));
      zoom.max = width === zoom.length ? width : zoom.min + width;
      reset.disabled = zoom.isWhole();
      zoom.listeners.forEach((listener) => listener());
    },
    // As a live run grows, a view of all of it grows too.
    resize(length, keepsView) {
      const view = keepsView && !zoom.isWhole() ? [zoom.min, zoom.max] : [0, length];
      zoom.length = length;
      zoom.set(...view);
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

function axis(options) {
  const line = { stroke: () => colour("grid"), width: 1 };
  return {
    stroke: () => colour("muted"),
    font: `11px ${FONT}`,
    grid: line,
    ticks: { ...line, size: 4 },
    ...options,
  };
}

// An axis of steps. `first` is the number of step 0 if they count on from it; otherwise `numberAt` tells.
function stepAxis(first, numberAt) {
  return axis({
    size: 26,
    grid: { show: false },
    splits(frame, _, min, max) {
      const offset = (first() ?? 0) - 0.5;
      const ticks = d3.ticks(min + offset, max + offset, Math.max(2, frame.width / 130));
      return ticks.filter(Number.isInteger).map((tick) => tick - offset);
    },
    values: (_, places) =>
      places.map((x) => integer(first() == null ? numberAt(x) : first() + Math.floor(x))),
  });
}

// `content(width)` gives {height, top, data?, label} for the visible range, and `draw` paints in CSS pixels.
// `describe(x, y)` gives the tooltip of a point.
function plot({ zoom, axes, series = [{}], content, draw, describe, onClick, sync }) {
  const root = el("div.plot");
  let [top, pressedAt, hasContent] = [1, 0, false];
  const frame = new uPlot(
    {
      width: 600,
      height: 100,
      padding: [axes[0].side === 0 ? 0 : 8, 20, axes[0].show === false ? 6 : 0, 0],
      legend: { show: false },
      scales: { x: { time: false, range: () => [zoom.min, zoom.max] }, y: { range: () => [0, top] } },
      axes,
      series: [{}, ...series],
      cursor: {
        y: false,
        points: { show: false },
        drag: { setScale: false, dist: 4 },
        bind: { dblclick: () => zoom.reset },
        sync: sync && {
          key: sync,
          filters: { pub: (type) => type === "mousemove" || type === "mouseleave" },
        },
      },
      hooks: { draw: draw ? [paint] : [], setSelect: [zoomToSelection] },
    },
    [[], ...series.map(() => [])],
    root,
  );

  function paint() {
    if (!hasContent) return;
    const { ctx, bbox } = frame;
    const [width, height] = [bbox.width / uPlot.pxRatio, bbox.height / uPlot.pxRatio];
    ctx.save();
    ctx.translate(bbox.left, bbox.top);
    ctx.scale(uPlot.pxRatio, uPlot.pxRatio);
    ctx.beginPath();
    ctx.rect(0, 0, width, height);
    ctx.clip();
    Object.assign(ctx, { font: `11px ${FONT}`, textAlign: "left", textBaseline: "middle", lineWidth: 1 });
    const x = d3.scaleLinear([zoom.min, zoom.max], [0, width]);
    draw(ctx, { x, y: d3.scaleLinear([0, top], [height, 0]), width, height });
    ctx.restore();
  }

  function zoomToSelection() {
    const { left, width } = frame.select;
    frame.setSelect({ left: 0, width: 0 }, false);
    if (width > 3) zoom.set(frame.posToVal(left, "x"), frame.posToVal(left + width, "x"));
  }

  function refresh() {
    if (!root.clientWidth) return;
    const shown = content(root.clientWidth - AXIS_WIDTH - 20);
    [top, hasContent] = [shown.top || 1, true];
    frame.batch(() => {
      frame.setSize({ width: root.clientWidth, height: shown.height });
      frame.setData(
        shown.data ?? [
          [zoom.min, zoom.max],
          [null, null],
        ],
      );
    });
    root.setAttribute("aria-label", shown.label);
  }

  function pointOf(event) {
    const box = frame.over.getBoundingClientRect();
    return [frame.posToVal(event.clientX - box.left, "x"), frame.posToVal(event.clientY - box.top, "y")];
  }

  const listen = frame.over.addEventListener.bind(frame.over);
  listen("mousemove", (event) => {
    const description = !event.buttons && describe(...pointOf(event));
    description ? tooltip.show(event, description) : tooltip.hide();
  });
  listen("mouseleave", () => tooltip.hide());
  listen("mousedown", (event) => (pressedAt = event.clientX));
  listen("click", (event) => Math.abs(event.clientX - pressedAt) < 4 && onClick?.(...pointOf(event)));
  listen("wheel", (event) => {
    const sideways = event.shiftKey
      ? event.deltaX || event.deltaY
      : Math.abs(event.deltaX) > Math.abs(event.deltaY) && event.deltaX;
    if (event.ctrlKey || event.metaKey)
      zoom.scale(2 ** Math.max(-0.5, Math.min(0.5, event.deltaY / 50)), pointOf(event)[0]);
    else if (sideways) zoom.pan(sideways / frame.width);
    else return;
    event.preventDefault();
  });
  root.setAttribute("role", "img");
  new ResizeObserver(() => root.clientWidth !== frame.width && requestAnimationFrame(refresh)).observe(root);
  zoom.listeners.push(refresh);
  theme.listeners.push(refresh);
  return { root, refresh };
}
