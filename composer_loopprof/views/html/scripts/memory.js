// The peak of memory: its parts through a step, against the limit, and what holds it.

// From the bottom of the chart up, each with its colour.
const MEMORY_PARTS = {
  parameters: "checkpoint",
  optimizer: "optimizer",
  other: "other",
  gradients: "backward",
  activations: "forward",
};
// A limit that is further above the peak would flatten the chart, and is only named.
const LIMIT_IN_VIEW = 6;

function memorySection() {
  const { root, note, tools, body } = section("memory", "The peak");
  const [legend, words] = [el("ul.legend"), el("div.words")];
  const [zoom, holders] = [zoomable(4), sortableTable()];
  let [memory, totals, phases] = [null, [], []];

  const isLimitInView = () => memory.limit_bytes && memory.limit_bytes < LIMIT_IN_VIEW * memory.peak_bytes;

  function content() {
    const highest = Math.max(memory.peak_bytes, isLimitInView() ? memory.limit_bytes : 0);
    return { height: 240, top: 1.12 * highest, label: `Memory through a step: ${memory.headline}` };
  }

  function draw(ctx, { x, y, width, height }) {
    const below = totals.map(() => 0);
    for (const [part, name] of Object.entries(MEMORY_PARTS)) {
      ctx.fillStyle = colour(name);
      ctx.beginPath();
      memory.chart.parts[part].forEach((size, at) => {
        ctx.rect(x(at), y(below[at] + size), x(at + 1) - x(at), height - y(size));
        below[at] += size;
      });
      ctx.fill();
    }
    for (const { name, from, to } of phases) {
      ctx.fillStyle = colour(name) || colour("other");
      ctx.fillRect(x(from), 0, x(to) - x(from), 14);
      ctx.fillStyle = colour("on-phase");
      const left = Math.max(0, x(from));
      if (x(to) - left > ctx.measureText(name).width + 8) ctx.fillText(name, left + 4, 7.5);
    }
    const level = (size, label, name, side) => {
      ctx.strokeStyle = ctx.fillStyle = colour(name);
      ctx.setLineDash([4, 3]);
      ctx.stroke(new Path2D(`M0 ${y(size)}H${width}`));
      ctx.textAlign = side;
      ctx.fillText(`${label} ${bytes(size)}`, side === "left" ? 4 : width - 4, y(size) + 9);
    };
    level(memory.peak_bytes, "peak", "text", "left");
    if (isLimitInView()) level(memory.limit_bytes, "limit", "alarm", "right");
    else if (memory.limit_bytes) {
      Object.assign(ctx, { fillStyle: colour("alarm"), textAlign: "right" });
      ctx.fillText(`↑ limit ${bytes(memory.limit_bytes)}`, width - 4, y(memory.peak_bytes) + 9);
    }
  }

  function describe(place) {
    const at = Math.max(0, Math.min(totals.length - 1, Math.floor(place)));
    const parts = Object.keys(MEMORY_PARTS).reverse();
    return {
      title: `${bytes(totals[at])} in ${phases.find(({ to }) => at < to).name || "the step"}`,
      rows: parts.map((part) => [memory.names[part], bytes(memory.chart.parts[part][at])]),
    };
  }

  const sizes = axis({ size: AXIS_WIDTH, gap: 2, values: (_, ticks) => ticks.map(bytes) });
  const chart = plot({ zoom, axes: [{ show: false }, sizes], content, draw, describe });
  const caption = el("p.note.axis-name");
  const drawing = el("div", { hidden: "" }, chart.root, caption);
  fill(tools, zoom.controls);
  fill(body, legend, drawing, words, holders.root);

  function showChart(key) {
    totals = d3.transpose(Object.values(memory.chart.parts)).map((column) => d3.sum(column));
    let end = 0;
    phases = memory.chart.phases.map(([name, length]) => ({ name, from: end, to: (end += length) }));
    zoom.resize(totals.length, key);
  }

  function holdersTable() {
    const { name, text, share } = COLUMNS;
    const known = (value) => (value === "-" ? null : value);
    // A snapshot knows lines, and neither modules nor operators.
    const rows = memory.holders.map((row) => ({
      ...row,
      key: `${row.module} ${row.line} ${row.operator}`,
      name: known(row.module) ?? row.line,
      operator: known(row.operator),
      line: known(row.module) && known(row.line),
    }));
    const columns = [
      name("Held at the peak by"),
      { title: "Size", value: (row) => row.bytes, cell: bytes, isDefault: true },
      share((row) => row.bytes / memory.peak_bytes),
      text("Mostly from", "operator"),
      text("Line", "line"),
    ];
    return { title: "Held at the peak", rows, columns: filledColumns(rows, columns) };
  }

  function show({ page }) {
    memory = page.memory;
    root.hidden = !memory;
    drawing.hidden = tools.hidden = !memory?.chart;
    if (root.hidden) return;
    const entry = ([part, size]) =>
      size > 0 &&
      el("li", { "data-key": part }, swatch(MEMORY_PARTS[part]), memory.names[part], el("b", {}, bytes(size)));
    update(caption, `${page.about ? "The snapshot's history" : "One traced step"}, in the order of its allocations`);
    update(note, capitalized(memory.headline));
    update(legend, d3.sort(Object.entries(memory.parts), ([, size]) => -size).map(entry));
    update(
      words,
      memory.sentences.map((sentence) => el("p", {}, prose(sentence))),
    );
    if (memory.chart) showChart(page.identity);
    if (memory.holders.length) holders.show(holdersTable(), page.identity);
    else fill(holders.root);
  }
  return { root, show };
}
