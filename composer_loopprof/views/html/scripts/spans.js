// Drawing a timeline: tracks of rows of [start, length, label], in microseconds.

const SPAN_HEIGHT = 20;
const FEWEST_LINES = 6;
// Browsers refuse a taller canvas.
const TALLEST_TIMELINE = 8000;
const SPAN_KINDS = {
  cpu_op: "operator",
  gc: "garbage collection",
  line: "a line: its time is an estimate, and its place is not its moment",
  gap: "between events",
  user_annotation: "annotation",
  gpu_annotation: "annotation: no work of the GPU's",
};
const GPU_LEGEND = [
  ["kernel", "kernel"],
  ["collective", "collective"],
  ["copy", "copy"],
  ["gpu_annotation", "annotation"],
];

function spanChart(zoom, onSelect) {
  let [timeline, lines, lineHeight, shownKey, gap] = [null, [], SPAN_HEIGHT, null, null];
  const firstEndingAfter = d3.bisector(([start, length]) => start + length).left;
  const lineCount = () => Math.max(lines.length, FEWEST_LINES);

  function content() {
    const label = `${duration((zoom.max - zoom.min) / 1e6)} of ${duration(zoom.length / 1e6)}`;
    return { height: lineCount() * lineHeight + 6, top: lineCount(), label };
  }

  function draw(ctx, view) {
    const pitch = view.height / lineCount();
    const colourOf = remembered((label) => spanColour(...timeline.labels[label].slice(1, 3)));
    const inks = Object.fromEntries(["on-phase", "muted"].map((name) => [name, colour(name)]));
    lines.forEach((line, index) => {
      const band = { top: Math.round(index * pitch), height: Math.round(pitch) - 1, colourOf, inks };
      ctx.fillStyle = inks.muted;
      if (line.title) ctx.fillText(line.title, 2, band.top + pitch / 2 + 1);
      else drawLine(ctx, view, line, band);
    });
    if (!gap) return;
    const [left, right] = [view.x(gap[0]), view.x(gap[0] + gap[1])];
    Object.assign(ctx, { fillStyle: colour("traced-band"), strokeStyle: colour("accent") });
    ctx.fillRect(left, 0, right - left, view.height);
    ctx.strokeRect(left, -1, right - left, view.height + 2);
  }

  function drawLine(ctx, { x, width }, line, { top, height, colourOf, inks }) {
    // A pixel that thin spans share is as strong as they fill it, so that an idle GPU looks idle.
    const pixels = new Map();
    for (let at = firstEndingAfter(line, zoom.min); at < line.length && line[at][0] <= zoom.max; at++) {
      const [start, length, label] = line[at];
      const [left, right] = [Math.max(0, x(start)), Math.min(width, x(start + length))];
      const [room, [name, kind]] = [right - left, timeline.labels[label]];
      if (room < 1) {
        const pixel = Math.floor(left);
        pixels.set(pixel, { label, filled: room + (pixels.get(pixel)?.filled ?? 0) });
        continue;
      }
      const isHollow = kind === "gpu_annotation";
      ctx.fillStyle = ctx.strokeStyle = colourOf(label);
      if (isHollow) ctx.strokeRect(left + 0.5, top + 0.5, room - 1, height - 1);
      else ctx.fillRect(left, top, room > 3 ? room - 1 : room, height);
      if (room > 30 && height > 11) {
        ctx.fillStyle = inks[isHollow ? "muted" : "on-phase"];
        ctx.fillText(fitted(ctx, name, duration(length / 1e6), room - 9), left + 4, top + (height + 1) / 2);
      }
    }
    for (const [pixel, { label, filled }] of pixels) {
      Object.assign(ctx, { fillStyle: colourOf(label), globalAlpha: Math.min(1, 0.3 + 0.7 * filled) });
      ctx.fillRect(pixel, top, 1, height);
    }
    ctx.globalAlpha = 1;
  }

  function fitted(ctx, name, time, room) {
    const width = (text) => ctx.measureText(text).width;
    const start = name.slice(0, room / 3); // measuring all of a kernel's name is slow
    if (width(`${start}  ${time}`) <= room) return `${start}  ${time}`;
    return width(start) <= room
      ? start
      : `${start.slice(0, Math.max(1, Math.floor((start.length * room) / width(start)) - 2))}…`;
  }

  function spanAt(time, y) {
    const line = lines[Math.floor(lineCount() - y)];
    if (!Array.isArray(line)) return null;
    const slack = (zoom.max - zoom.min) / 200; // a span thinner than a finger can be pointed at too
    const near = [time, time - slack].map((from) => line[firstEndingAfter(line, from)]);
    return near.find((span, index) => span && span[0] <= time + index * slack);
  }

  function describeSpan([start, length, label]) {
    const [name, kind, phase, fullName] = timeline.labels[label];
    const rows = [
      ["takes", duration(length / 1e6)],
      ["starts at", duration(start / 1e6, 5)],
    ];
    return {
      title: name,
      note: SPAN_KINDS[kind] ?? kind,
      code: fullName,
      rows: phase ? [...rows, ["phase", phaseLabel(phase)]] : rows,
    };
  }

  function zoomTo([start, length]) {
    zoom.set(start - length / 20, start + length * 1.05);
  }

  function onClick(time, y) {
    const span = spanAt(time, y);
    onSelect(span && describeSpan(span));
    if (span) zoomTo(span);
  }

  // Sideways to the next span of the line, or up and down to the nearest of the next line.
  function walk(from, right, down) {
    const filled = d3.range(lines.length).filter((index) => lines[index].length);
    const index = filled[from ? filled.indexOf(from.index) + down : 0] ?? from?.index;
    const line = lines[index];
    if (!line) return null;
    const near =
      from && !down ? from.at + right : firstEndingAfter(line, Math.max(zoom.min, from?.from ?? 0));
    const at = Math.max(0, Math.min(line.length - 1, near));
    const [start, length] = line[at];
    zoom.reveal(start, start + length);
    return {
      index,
      at,
      from: start,
      to: start + length,
      low: lineCount() - index - 1,
      high: lineCount() - index,
    };
  }

  const describe = (time, y) => (spanAt(time, y) ? describeSpan(spanAt(time, y)) : null);
  const margin = () => axis({ size: 10, values: () => [], grid: { show: false }, ticks: { show: false } });
  const values = (_, ticks) => ticks.map((tick) => duration(tick / 1e6, 9));
  const grid = axis({ side: 0, size: 0, space: 100, values: () => [], ticks: { show: false } });
  const spans = plot({ zoom, axes: [grid, margin()], content, draw, describe, onClick, walk });
  // The axis is a chart of its own, so that it stays while the spans scroll.
  const ruler = plot({
    zoom,
    axes: [axis({ side: 0, size: 26, space: 100, values }), margin()],
    content: () => ({ height: 28, label: "Time axis" }),
  });
  ruler.root.className = "ruler";
  const [legend, viewer] = [el("ul.legend"), el("div.viewer", {}, spans.root)];
  const root = el("div", {}, legend, ruler.root, viewer);

  function showLegend() {
    const kinds = new Set(timeline.labels.map(([, kind]) => kind));
    const hasPhases = timeline.labels.some(([, kind, phase]) => kind === "kernel" && phase);
    const entry = ([kind, name]) =>
      el(
        "li",
        {},
        el(`i.swatch.${kind}`),
        kind === "kernel" && hasPhases ? "kernel, in its phase's colour" : name,
      );
    update(legend, GPU_LEGEND.filter(([kind]) => kinds.has(kind)).map(entry));
  }

  function show(shown, key) {
    [timeline, gap] = [shown, null];
    lines = timeline.tracks.flatMap((track) => [{ title: track.name }, ...track.rows]);
    lineHeight = Math.min(SPAN_HEIGHT, TALLEST_TIMELINE / lines.length);
    showLegend();
    if (key !== shownKey) [viewer.scrollTop, shownKey] = [0, key];
    zoom.resize(timeline.length || 1, key);
  }

  function zoomToSpan(name) {
    const span = lines
      .filter(Array.isArray)
      .flat()
      .find(([, , label]) => timeline.labels[label][0] === name);
    if (span) zoomTo(span);
  }

  // Marks one of the timeline's `gaps`, with as much again in view on either side.
  function zoomToGap(kind) {
    gap = timeline.gaps[kind];
    if (!gap) return;
    const [start, length, title] = gap;
    viewer.scrollTop = 0;
    zoom.set(start - length, start + 2 * length);
    onSelect({ title, rows: [["for", duration(length / 1e6)]] });
  }
  return { root, show, zoomToSpan, zoomToGap };
}
