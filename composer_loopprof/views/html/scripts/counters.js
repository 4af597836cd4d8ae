// System counters, on the axis of the steps above them.

const COUNTER_CHARTS = [
  [
    "CPU",
    "%",
    { "cpu/process/cpu_percent": "this process, of one core", "cpu/cpu_percent": "node, of all cores" },
  ],
  ["GPU", "%", { "gpu/utilization_percent": "utilization" }],
  ["GPU clock", " MHz", { "gpu/clock_mhz": "of its cores" }],
  ["GPU memory", " GB", { "memory/cuda/allocated_gb": "allocated", "memory/cuda/reserved_gb": "reserved" }],
  ["Process memory", " GB", { "memory/process/rss_gb": "resident" }],
  ["Workers' memory", " GB", { "memory/workers/private_gb": "not shared" }],
  ["Node memory", " GB", { "memory/virtual/used_gb": "used", "memory/swap/used_gb": "swap" }],
  ["Disk", " MB/s", { "disk/read_mb_per_s": "read", "disk/write_mb_per_s": "written" }],
  ["Network", " MB/s", { "network/recv_mb_per_s": "received", "network/sent_mb_per_s": "sent" }],
];

function counterCharts(zoom) {
  const charts = COUNTER_CHARTS.map((layout) => counterChart(zoom, ...layout));
  const idle = el("p.note.idle");

  function show(counters) {
    const zero = charts.filter((chart) => chart.show(counters) === "zero");
    idle.textContent = zero.length
      ? `Zero in every sample: ${zero.map((chart) => chart.title).join(", ")}`
      : "";
  }
  return {
    root: el(
      "div.counters",
      {},
      charts.map((chart) => chart.root),
      idle,
    ),
    show,
  };
}

function counterChart(zoom, title, unit, labels) {
  const keys = Object.keys(labels);
  const withUnit = (value) => `${rounded(value)}${unit}`;
  const legend = el("ul.legend");
  let lines = [];

  function content() {
    const data = uPlot.join(lines.map((line) => (line ? [line.x, line.y] : [[], []])));
    const highest = d3.max(lines.flatMap((line) => line?.y ?? []));
    return {
      height: 54,
      top: d3.nice(0, highest, 8)[1],
      data,
      label: `${title}, up to ${withUnit(highest)}`,
    };
  }

  const chart = plot({
    zoom,
    axes: [
      { show: false },
      axis({
        size: AXIS_WIDTH,
        gap: 2,
        splits: (_, __, min, max) => [min, max],
        values: (_, ticks) => ticks.map(withUnit),
      }),
    ],
    series: keys.map((_, index) => ({
      stroke: () => colour(`line-${index}`),
      fill: index ? undefined : () => colour("line-area"),
      width: 1.5,
      spanGaps: true,
      points: { show: (frame) => frame.data[0].length < 3, size: 5 },
    })),
    content,
    describe: (x) => ({
      title,
      rows: lines.flatMap((line, index) =>
        line ? [[labels[keys[index]], withUnit(line.y[d3.bisectCenter(line.x, x)])]] : [],
      ),
    }),
    sync: "steps",
  });
  const root = el("div.counter", { hidden: "", tabindex: -1, "data-counters": keys.join(" ") }, legend, chart.root);

  function show(counters) {
    lines = keys.map((key) => counters[key]);
    root.hidden = !lines.some((line) => line?.y.some(Boolean));
    const range = ({ y }) => [...new Set(d3.extent(y).map(withUnit))].join(" to ");
    const entry = (key, index) =>
      lines[index] && el("li", {}, swatch(`line-${index}`), `${labels[key]}: ${range(lines[index])}`);
    fill(legend, el("li", {}, el("b", {}, title)), keys.map(entry));
    return root.hidden && lines.some(Boolean) ? "zero" : "";
  }
  return { root, title, show };
}
