// Drawing a timeline: tracks of rows of [start, length, label], in microseconds.

const SPAN_HEIGHT = 20;
// Browsers refuse a taller canvas.
const TALLEST_TIMELINE = 8000;
const SPAN_KINDS = {
  cpu_op: "operator",
  gc: "garbage collection",
  gap: "between events",
  user_annotation: "annotation",
};

function spanChart(zoom) {
  let [timeline, lines, lineHeight] = [null, [], SPAN_HEIGHT];
  const firstEndingAfter = d3.bisector(([start, length]) => start + length).left;

  function content() {
    const label = `${duration((zoom.max - zoom.min) / 1e6)} of ${duration(zoom.length / 1e6)}`;
    return { height: Math.max(lines.length, 6) * lineHeight + 32, top: Math.max(lines.length, 6), label };
  }

  function draw(ctx, { x, height, width }) {
    const colours = new Map();
    const colourOf = (label) => {
      const [, kind, phase] = timeline.labels[label];
      if (!colours.has(kind + phase)) colours.set(kind + phase, spanColour(kind, phase));
      return colours.get(kind + phase);
    };
    const [ink, muted] = [colour("on-phase"), colour("muted")];
    const pitch = height / Math.max(lines.length, 6);
    lines.forEach((line, index) => {
      const [top, middle] = [Math.round(index * pitch), (index + 0.5) * pitch];
      if (line.title) {
        ctx.fillStyle = muted;
        return ctx.fillText(line.title, 2, middle + 1);
      }
      let painted = -1;
      for (let at = firstEndingAfter(line, zoom.min); at < line.length && line[at][0] <= zoom.max; at++) {
        const [start, length, label] = line[at];
        const [left, right] = [Math.max(0, x(start)), Math.min(width, x(start + length))];
        if (right <= painted) continue; // many spans share a pixel
        const room = right - left;
        painted = Math.max(right, left + 0.6);
        ctx.fillStyle = colourOf(label);
        ctx.fillRect(left, top, room > 3 ? room - 1 : painted - left, Math.round(pitch) - 1);
        if (room > 30 && pitch > 12) {
          ctx.fillStyle = ink;
          ctx.fillText(
            fitted(ctx, timeline.labels[label][0], duration(length / 1e6), room - 9),
            left + 4,
            middle,
          );
        }
      }
    });
  }

  function fitted(ctx, name, time, room) {
    const width = (text) => ctx.measureText(text).width;
    if (width(`${name}  ${time}`) <= room) return `${name}  ${time}`;
    return width(name) <= room
      ? name
      : `${name.slice(0, Math.max(1, Math.floor((name.length * room) / width(name)) - 2))}…`;
  }

  function spanAt(time, y) {
    const line = lines[Math.floor(Math.max(lines.length, 6) - y)];
    if (!Array.isArray(line)) return null;
    const slack = (zoom.max - zoom.min) / 600; // a span thinner than a pixel can be pointed at too
    const near = [time, time - slack].map((from) => line[firstEndingAfter(line, from)]);
    return near.find((span, index) => span && span[0] <= time + index * slack);
  }

  function describe(time, y) {
    const span = spanAt(time, y);
    if (!span) return null;
    const [name, kind, phase] = timeline.labels[span[2]];
    const rows = [
      ["takes", duration(span[1] / 1e6)],
      ["starts at", duration(span[0] / 1e6, 5)],
    ];
    return {
      title: name,
      note: SPAN_KINDS[kind] ?? kind,
      rows: phase ? [...rows, ["phase", phaseLabel(phase)]] : rows,
    };
  }

  function onClick(time, y) {
    const span = spanAt(time, y);
    if (span) zoom.set(span[0] - span[1] / 20, span[0] + span[1] * 1.05);
  }

  const values = (_, ticks) => ticks.map((tick) => duration(tick / 1e6, 9));
  const axes = [
    axis({ side: 0, size: 28, space: 100, values }),
    axis({ size: 10, values: () => [], grid: { show: false }, ticks: { show: false } }),
  ];
  const { root } = plot({ zoom, axes, content, draw, describe, onClick });

  function show(shown) {
    timeline = shown;
    lines = timeline.tracks.flatMap((track) => [{ title: track.name }, ...track.rows]);
    lineHeight = Math.min(SPAN_HEIGHT, TALLEST_TIMELINE / lines.length);
    zoom.resize(timeline.length || 1, false);
  }
  return { root, show };
}
