// Step time over the whole run. A bar is always one real step: the slowest of those that share its place.

const NARROWEST_BAR = 3;
// A step this many times as long as most is cut off and labelled, or it would flatten the others.
const OUTLIER = 4;

function stepsSection(go) {
  const { root, note, tools, body } = section("steps", "Step time");
  const zoom = zoomable(4);
  const legend = el("ul.legend");
  const counters = counterCharts(zoom);
  const fit = button("Full height", () => setFullHeight(!isFullHeight), { "aria-pressed": false });
  let [stream, series, heights, bars, stepsPerBar, isFullHeight] = [null, null, [], [], 1, false];
  const barAt = (x) => bars.find(({ from, to }) => from <= x && x < to);

  function setFullHeight(value) {
    fit.setAttribute("aria-pressed", (isFullHeight = value));
    chart.refresh();
  }

  function content(width) {
    const { size, count } = series;
    const entries = Math.max(1, Math.ceil(((zoom.max - zoom.min) / size / width) * NARROWEST_BAR));
    const starts = d3.range(
      Math.floor(zoom.min / size / entries) * entries,
      Math.min(heights.length, zoom.max / size),
      entries,
    );
    stepsPerBar = entries * size;
    bars = starts.map((start) => {
      const end = Math.min(heights.length, start + entries);
      const [from, to] = [start * size, Math.min(count, end * size)];
      return {
        from,
        to,
        entry: start + d3.maxIndex(heights.slice(start, end)),
        mean: d3.sum(series.total.slice(start, end)) / (to - from),
        isTraced: series.traced.slice(start, end).includes(1),
      };
    });
    const shown = bars.map((bar) => heights[bar.entry]);
    const [tallest, usual] = [d3.max(shown), d3.quantile(shown, 0.9)];
    const hasOutliers = tallest > OUTLIER * usual;
    fit.hidden = !hasOutliers;
    const slowest = bars[d3.maxIndex(shown)].entry;
    const visible = Math.ceil(zoom.max) - Math.floor(zoom.min);
    note.textContent = joined(
      zoom.isWhole() ? `All ${counted(count, "step")}` : `${integer(visible)} of ${counted(count, "step")}`,
      stepsPerBar > 1 && `a bar is the slowest of ${integer(stepsPerBar)}`,
      `slowest in view: step ${integer(series.step[slowest])}, ${duration(tallest / 1e6)}`,
      stream.on_device && "the GPU's times",
      "click a bar for its timeline",
    );
    fill(
      legend,
      Object.keys(series.phases).map((phase) => el("li", {}, phaseLabel(phase))),
      stepsPerBar > 1 && el("li", {}, el("i.swatch.mean"), "mean step"),
      series.traced.includes(1) && el("li", {}, el("i.swatch.traced"), "traced"),
    );
    return {
      height: 270,
      top: hasOutliers && !isFullHeight ? 2.2 * usual : 1.12 * tallest,
      label: note.textContent,
    };
  }

  function draw(ctx, view) {
    const edges = (bar) => [Math.round(view.x(bar.from)), Math.round(view.x(bar.to))];
    for (const [left, right] of bars.filter((bar) => bar.isTraced).map(edges)) {
      ctx.fillStyle = colour("traced-band");
      ctx.fillRect(left, 0, Math.max(1, right - left), view.height);
      ctx.fillStyle = colour("accent");
      ctx.fillRect(left, 0, Math.max(1, right - left), 3);
    }
    const stacked = bars.map(() => 0);
    for (const [phase, times] of Object.entries(series.phases)) {
      ctx.fillStyle = colour(phase);
      bars.forEach((bar, index) => {
        const [left, right] = edges(bar);
        const [low, high] = [view.y(stacked[index]), view.y((stacked[index] += times[bar.entry]))];
        const gap = view.x(stepsPerBar) - view.x(0) > 5 ? 1 : 0;
        ctx.fillRect(left, high, Math.max(1, right - left - gap), low - high);
      });
    }
    if (stepsPerBar > 1) {
      ctx.strokeStyle = colour("text");
      ctx.beginPath();
      bars.forEach((bar) => ctx.lineTo(view.x((bar.from + bar.to) / 2), view.y(bar.mean)));
      ctx.stroke();
    }
    drawEpochs(ctx, view);
    drawOutliers(ctx, view);
  }

  function drawEpochs(ctx, { x, height }) {
    const first = Math.floor(zoom.min / series.size);
    const starts = d3
      .range(first, Math.min(heights.length, zoom.max / series.size))
      .filter((entry) => entry === first || series.epoch[entry] !== series.epoch[entry - 1]);
    Object.assign(ctx, { strokeStyle: colour("line-1"), fillStyle: colour("muted") });
    ctx.setLineDash([3, 3]);
    let [freeForLine, freeForLabel] = [1, 0];
    for (const entry of starts) {
      const [left, label] = [
        Math.max(0, Math.round(x(entry * series.size))),
        `epoch ${integer(series.epoch[entry])}`,
      ];
      if (left >= freeForLine) {
        ctx.strokeRect(left - 0.5, -1, 0, height + 2);
        freeForLine = left + 30;
      } else if (left) continue;
      if (left >= freeForLabel) {
        ctx.fillText(label, left + 5, 12);
        freeForLabel = left + ctx.measureText(label).width + 30;
      }
    }
    ctx.setLineDash([]);
  }

  function drawOutliers(ctx, { x, y, width }) {
    const labelled = [];
    ctx.fillStyle = colour("alarm");
    for (const bar of d3
      .sort(bars, (bar) => -heights[bar.entry])
      .filter((bar) => y(heights[bar.entry]) < 0)) {
      const middle = x((bar.from + bar.to) / 2);
      ctx.fill(new Path2D(`M${middle} 0l5 9h-10z`));
      if (labelled.some((other) => Math.abs(other - middle) < 70)) continue;
      labelled.push(middle);
      const side = middle > width - 70 ? -1 : 1;
      ctx.textAlign = side > 0 ? "left" : "right";
      ctx.fillText(
        duration(heights[bar.entry] / 1e6),
        middle + side * (4 + (x(bar.to) - x(bar.from)) / 2),
        27,
      );
    }
  }

  function describe(x) {
    const bar = barAt(x);
    if (!bar) return null;
    const { entry, from, to } = bar;
    const phases = Object.entries(series.phases).filter(([, times]) => times[entry]);
    return {
      title: `Step ${integer(series.step[entry])}: ${duration(heights[entry] / 1e6)}`,
      note: joined(
        `epoch ${integer(series.epoch[entry])}`,
        to - from > 1 && `slowest of ${integer(to - from)}, mean ${duration(bar.mean / 1e6)}`,
        bar.isTraced && (to - from > 1 ? "some traced" : "traced"),
      ),
      rows: phases.reverse().map(([phase, times]) => [phaseLabel(phase), duration(times[entry] / 1e6)]),
    };
  }

  // The page has only the phases of most steps, so their timeline is those, end to end.
  function onClick(x) {
    const entry = barAt(x)?.entry;
    if (entry == null) return;
    const [step, epoch, length] = [series.step[entry], series.epoch[entry], heights[entry]];
    const phases = Object.entries(series.phases).filter(([, times]) => times[entry]);
    const ends = d3.cumsum(phases, ([, times]) => times[entry]);
    const row = phases.map(([, times], index) => [ends[index] - times[entry], times[entry], index]);
    const name = `${stream.on_device ? "GPU, " : ""}phases added up, as the page does not have this step's spans`;
    const timeline = {
      length,
      labels: phases.map(([phase]) => [phase, "phase", phase]),
      tracks: [{ name, rows: [row] }],
    };
    go.step(stream.name, { step, epoch, seconds: length / 1e6, timeline });
  }

  function walk(box, right) {
    const next = !box ? Math.floor(zoom.min) : right > 0 ? box.to : box.from + right;
    const x = Math.max(0, Math.min(series.count - 1, next));
    zoom.reveal(x, x + 1);
    return { ...barAt(x), low: 0, high: Infinity };
  }

  const chart = plot({
    zoom,
    axes: [
      stepAxis(
        () => series?.first,
        (x) => series?.step[Math.floor(x / series.size)] ?? 0,
      ),
      axis({ size: AXIS_WIDTH, space: 44, values: (_, ticks) => ticks.map((tick) => duration(tick / 1e6)) }),
    ],
    content,
    draw,
    describe,
    onClick,
    walk,
    sync: "steps",
  });
  fill(tools, fit, zoom.controls);
  fill(body, legend, chart.root, el("p.note.axis-name", {}, "step"), counters.root);

  function show(view) {
    stream = view.stream;
    root.hidden = !stream?.series;
    if (root.hidden) return;
    series = stream.series;
    const phases = Object.values(series.phases);
    heights = series.step.map((_, entry) => d3.sum(phases, (times) => times[entry]));
    counters.show(stream.counters);
    zoom.resize(series.count, view.key);
  }
  return { root, show };
}
