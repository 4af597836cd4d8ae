// What all charts share: a uPlot frame that follows a zoom, the pointer and the keyboard.

const AXIS_WIDTH = 62;
const FONT = getComputedStyle(document.body).fontFamily;
const DOUBLE_CLICK_MS = 280;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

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
// `describe(x, y)` gives the tooltip of a point. `walk(box, right, down)` gives the box {from, to, low, high}
// that an arrow key leads to, or the first one for a null box.
function plot({ zoom, axes, series = [{}], content, draw, describe, onClick, walk, sync }) {
  const root = el("div.plot", { role: walk ? "application" : "img", tabindex: walk && 0 });
  const ring = el("div.ring", { hidden: "" });
  let [top, pressedAt, hasContent, box, boxKey, clickTimer] = [1, 0, false, null, null, 0];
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
    if (boxKey !== zoom.key) [box, boxKey] = [null, zoom.key];
    placeRing();
  }

  const visiblePart = () => [Math.max(box.from, zoom.min), Math.min(box.to, zoom.max)];
  const middle = () => [d3.mean(visiblePart()), (box.low + Math.min(box.high, top)) / 2];

  function placeRing() {
    ring.hidden = !box || box.to < zoom.min || box.from > zoom.max;
    if (ring.hidden) return;
    const [left, right] = visiblePart().map(d3.scaleLinear([zoom.min, zoom.max], [0, 100]));
    const [low, high] = [box.low, box.high].map((y) => 100 * Math.min(1, y / top));
    ring.style.inset = `${100 - high}% ${100 - right}% ${low}% ${left}%`;
  }

  function moveRing(right, down) {
    box = walk(box, right, down);
    placeRing();
    if (ring.hidden) return;
    ring.scrollIntoView({ block: "nearest" });
    const description = describe(...middle());
    description ? tooltip.showAt(ring, description) : tooltip.hide();
  }

  function onKey(event) {
    const factor = { "+": 0.5, "=": 0.5, "-": 2 }[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key in ARROWS) moveRing(...ARROWS[event.key]);
    else if (event.key === "Enter" && box) onClick?.(...middle());
    else if (event.key === "0") zoom.reset();
    else if (factor) zoom.scale(factor, box ? middle()[0] : undefined);
    else return;
    event.preventDefault();
  }

  function pointOf(event) {
    const box = frame.over.getBoundingClientRect();
    return [frame.posToVal(event.clientX - box.left, "x"), frame.posToVal(event.clientY - box.top, "y")];
  }

  const listen = frame.over.addEventListener.bind(frame.over);
  listen("mousemove", (event) => {
    const description = !event.buttons && describe?.(...pointOf(event));
    description ? tooltip.show(event, description) : tooltip.hide();
  });
  listen("mouseleave", () => tooltip.hide());
  listen("mousedown", (event) => (pressedAt = event.clientX));
  listen("click", (event) => {
    clearTimeout(clickTimer);
    // It may be the start of a double click, and must not lead away from under the pointer.
    if (onClick && event.detail < 2 && Math.abs(event.clientX - pressedAt) < 4)
      clickTimer = setTimeout(onClick, DOUBLE_CLICK_MS, ...pointOf(event));
  });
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
  frame.over.append(ring);
  root.addEventListener("keydown", onKey);
  root.addEventListener("focus", () => root.matches(":focus-visible") && moveRing(0, 0));
  root.addEventListener("blur", () => tooltip.hide());
  new ResizeObserver(() => root.clientWidth !== frame.width && requestAnimationFrame(refresh)).observe(root);
  zoom.listeners.push(refresh);
  theme.listeners.push(refresh);
  return { root, refresh };
}
