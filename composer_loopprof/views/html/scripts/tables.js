// Sortable tables of a stream's phases, callbacks, markers, operators and kernels.

const FIRST_ROWS = 12;

// A column sorts by `value`, and shows `cell` of it.
function tablesOf(stream) {
  const name = (title) => ({ title, value: (row) => row.name, isText: true, isName: true });
  const time = (title, key) => ({ title, value: (row) => row[key], cell: (seconds) => duration(seconds) });
  const phase = { title: "Phase", value: (row) => row.phase, cell: phaseLabel, isText: true };
  const calls = {
    title: "Calls",
    value: (row) => row.count,
    cell: (count) => (count ? integer(count) : "not triggered"),
  };
  const total = { ...time("Total", "total_s"), isDefault: true };
  const share = { title: "Share", value: (row) => row.total_s / stream.wall_s, cell: shareBar };
  const spread = [
    time("Mean", "mean_s"),
    time("Median", "p50_s"),
    time("p95", "p95_s"),
    time("p99", "p99_s"),
    time("Max", "max_s"),
    { title: "At step", value: (row) => row.max_step, cell: integer },
  ];
  const timed = [total, share, calls, ...spread];
  const traced = [phase, { ...time("Self time", "self_s"), isDefault: true }, calls];
  traced.push({ ...time("Mean"), value: (row) => row.self_s / row.count });
  // On a GPU, phases and callbacks come with its times, and the host's total is beside them.
  const host = stream.on_device ? [time("On host", "host_s")] : [];
  const [paced, hostOnly] = stream.on_device ? ["GPU time", "Host time"] : ["Time", "Time"];
  const phases = Object.entries(stream.phases ?? {}).map(([phase, row]) => ({ ...row, phase }));
  const event = { title: "Event", value: (row) => row.event, isText: true };
  const rest = [...(stream.between_events ?? []), stream.garbage_collection].filter(Boolean);
  return [
    ["Callbacks", stream.callbacks, [name("Callback"), event, ...timed, ...host], `${paced} of each call`],
    [
      "Markers",
      stream.markers,
      [name("Marker"), ...timed],
      `${hostOnly} of each call. It also counts in the phase around the marker`,
    ],
    ["Operators", stream.operators, [name("Operator"), ...traced], "The largest, in traced steps only"],
    ["Kernels", stream.kernels, [name("Kernel"), ...traced], gpuSummary(stream.gpu)],
    ["Phases", phases, [phase, total, share, ...spread, ...host], `${paced} in each step`],
    [
      "Other",
      rest,
      [name("Where"), ...timed],
      "The trainer's own time between events, and garbage collection",
    ],
  ]
    .filter(([, rows]) => rows?.length)
    .map(([title, rows, columns, note]) => {
      const isFilled = (column) => column !== phase || rows.some((row) => row.phase); // torch's own traces have none
      return { title, rows, columns: columns.filter(isFilled), note };
    });
}

function gpuSummary(gpu) {
  if (!gpu) return "";
  const whole = gpu.busy_s + gpu.copy_s + gpu.idle_s;
  return joined(
    `In traced steps the GPU was busy ${percent(gpu.busy_s / whole)}, copying ${percent(gpu.copy_s / whole)}, idle ${percent(gpu.idle_s / whole)}`,
    gpu.communication_kernels &&
      `${duration(gpu.exposed_communication_s)} of communication is not hidden by compute`,
  );
}

function shareBar(share, row) {
  const style = `width: ${Math.min(100, 100 * share)}%; background: var(--${row.phase ?? "profiler"})`;
  return el("span.share", {}, percent(share), el("span.track", {}, el("i", { style })));
}

function tablesCard() {
  const { root, note, tools, body } = card("tables", "Where the time goes");
  const tabs = segments("Table", (title) => change(() => (chosen = title)));
  const orders = new Map();
  let [tables, chosen, showsAll] = [[], "", false];
  fill(tools, tabs.root);

  function change(action) {
    action();
    render();
  }

  function render() {
    const { title, rows, columns, note: text } = tables.find((table) => table.title === chosen) ?? tables[0];
    const order = orders.get(title);
    const key =
      columns.find((column) => column.title === order?.by) ?? columns.find((column) => column.isDefault);
    const isAscending = order?.isAscending ?? false;
    const compare = key.isText ? (a, b) => a.localeCompare(b) : (a, b) => a - b;
    const [known, unknown] = [true, false].map((has) =>
      rows.filter((row) => (key.value(row) != null) === has),
    );
    const sorted = [
      ...known.sort((a, b) => compare(key.value(a), key.value(b)) * (isAscending ? 1 : -1)),
      ...unknown,
    ];

    const heading = (column, index) => {
      const sort = () => {
        change(() =>
          orders.set(title, {
            by: column.title,
            isAscending: column === key ? !isAscending : Boolean(column.isText),
          }),
        );
        body.querySelectorAll("th button")[index].focus({ preventScroll: true });
      };
      const direction = column === key ? (isAscending ? "ascending" : "descending") : "none";
      return el(
        column.isText ? "th.text" : "th",
        { scope: "col", "aria-sort": direction },
        button(column.title, sort),
      );
    };
    const cell = (column, row) => {
      const value = column.value(row);
      const content = value == null ? "–" : (column.cell?.(value, row) ?? value);
      return column.isName
        ? el("td.text.name", { title: value }, content)
        : el(column.isText ? "td.text" : "td", {}, content);
    };
    const lines = sorted.slice(0, showsAll ? undefined : FIRST_ROWS).map((row) =>
      el(
        "tr",
        {},
        columns.map((column) => cell(column, row)),
      ),
    );
    const scrolled = scroller.scrollLeft;
    fill(
      scroller,
      el("table", {}, el("thead", {}, el("tr", {}, columns.map(heading))), el("tbody", {}, lines)),
    );
    scroller.scrollLeft = scrolled;
    more.hidden = rows.length <= FIRST_ROWS;
    more.textContent = showsAll ? "Show fewer" : `Show all ${integer(rows.length)}`;
    note.textContent = text;
    tabs.show(
      tables.map((table) => [table.title, table.title]),
      title,
    );
  }

  const scroller = el("div.scroller");
  const more = button("", () => change(() => (showsAll = !showsAll)), { class: "more" });
  fill(body, scroller, more);

  function show(_, stream) {
    tables = stream ? tablesOf(stream) : [];
    root.hidden = !tables.length;
    if (tables.length) render();
  }
  return { root, show };
}
