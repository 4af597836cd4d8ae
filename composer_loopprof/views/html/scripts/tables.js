// A stream's tables: what each holds, and the section that shows one of them at a time.

const COLUMNS = {
  name: (title, value = (row) => row.name) => ({ title, value, isText: true, isName: true }),
  text: (title, key) => ({ title, value: (row) => row[key], isText: true }),
  time: (title, key) => ({ title, value: (row) => row[key], cell: (seconds) => duration(seconds) }),
  count: (title, key) => ({ title, value: (row) => row[key], cell: integer }),
  main: (title, key) => ({ ...COLUMNS.time(title, key), isDefault: true }),
  phase: { title: "Phase", value: (row) => row.phase, cell: phaseLabel, isText: true },
  calls: {
    title: "Calls",
    value: (row) => row.count,
    cell: (count) => (count ? integer(count) : "not triggered"),
  },
  share: (value) => ({ title: "Share", value, cell: shareBar }),
  // The step's number opens its timeline.
  step: (title, key, openStep) => ({
    title,
    value: (row) => row[key],
    cell: (step, row) =>
      row.timeline == null ? integer(step) : link(integer(step), () => openStep(row.timeline)),
  }),
};

function shareBar(share, row) {
  const style = `width: ${Math.min(100, 100 * share)}%; background: var(--${row.phase ?? "profiler"})`;
  return el("span.share", {}, percent(share), el("span.track", {}, el("i", { style })));
}

// The tables that have rows in the chosen phase. A table that `spans` phases is not filtered by row.
function tablesOf({ stream, phase }, openStep) {
  const [kernels, operators] = tracedTables(stream);
  const code = [linesTable(stream), modulesTable(stream)];
  return [kernels, ...code, operators, ratesTable(stream), ...timedTables(stream, openStep)]
    .filter((table) => !phase || !table.spans || table.spans.includes(phase))
    .map((table) => {
      const key = (row) => row.key ?? joined(row.name, row.event, row.phase, row.process);
      const rows = table.rows.filter((row) => !phase || table.spans || row.phase === phase);
      // A trace that torch alone wrote has no phases.
      const columns = table.columns.filter(
        (column) => column !== COLUMNS.phase || rows.some((row) => row.phase),
      );
      const total = rows.length > 1 && table.sumOf?.(rows);
      return { ...table, columns, total, rows: rows.map((row) => ({ ...row, key: key(row) })) };
    })
    .filter((table) => table.rows.length);
}

function tracedTables(stream) {
  const { name, phase, main, calls, time } = COLUMNS;
  const mean = { ...time("Mean"), value: (row) => (row.is_rest ? null : row.self_s / row.count) };
  const table = (title, noun, rows = [], note) => ({
    title,
    rows,
    note: `${note}, added up over ${stream.traced_scope}`,
    columns: [name(noun), main("Self time", "self_s"), phase, calls, mean],
    sumOf: (shown) => ({
      name: "All",
      is_rest: true,
      self_s: d3.sum(shown, (row) => row.self_s),
      count: d3.sum(shown, (row) => row.count),
    }),
  });
  return [
    table("Kernels", "Kernel", stream.kernels, "Time on the GPU"),
    table("Operators", "Operator", stream.operators, "Time on the host, on all its threads"),
  ];
}

function linesTable(stream) {
  const { name, phase, text, main } = COLUMNS;
  const line = (row) => {
    const detail = () => [
      row.source && el("code", {}, row.source),
      row.calls && el("p.note", {}, `calls ${row.calls}`),
    ];
    return {
      ...row,
      name: placeInCode(row),
      key: joined(placeInCode(row), row.phase, row.process, row.calls),
      detail,
    };
  };
  const place = name("Line", (row) => placeInCode({ ...row, file: row.file.split(/[\\/]/).pop() }));
  return {
    title: "Lines",
    rows: (stream.hot_lines ?? []).map(line),
    columns: [
      place,
      main("Time", "seconds"),
      COLUMNS.time("Waiting", "waiting_s"),
      phase,
      text("Process", "process"),
    ],
    note: "Estimated from stack samples of all steps. A worker's time is the part that the loop waited for",
  };
}

function modulesTable({ modules = [], gpu }) {
  const { name, text, time, main } = COLUMNS;
  const names = new Set((modules ?? []).map((row) => row.name));
  const above = (path) => path.slice(0, Math.max(0, path.lastIndexOf(".")));
  const parentOf = (path) => (path ? (names.has(above(path)) ? above(path) : parentOf(above(path))) : null);
  const rows = (modules ?? []).map((row) => ({ ...row, both_s: row.forward_s + row.backward_s }));
  const largest = d3.max(rows, (row) => row.both_s);
  return {
    title: "Modules",
    isTree: true,
    spans: ["forward", "backward"],
    rows: rows.map((row) => ({
      ...row,
      key: row.name,
      parent: parentOf(row.name),
      startsOpen: row.both_s > largest / 3,
    })),
    columns: [
      name("Module", (row) => row.name.slice(row.parent ? row.parent.length + 1 : 0) || "(the model)"),
      main("Total", "both_s"),
      COLUMNS.share((row) => row.both_s / largest),
      time("Forward", "forward_s"),
      time("Backward", "backward_s"),
      { title: "Work", value: (row) => row.flops || null, cell: flops },
      text("Type", "type"),
    ],
    note: `${gpu ? "GPU time" : "Time"} in one traced step, children included`,
  };
}

function ratesTable({ flop_count: count, traced_scope: scope }) {
  const { name, text, main, calls } = COLUMNS;
  const rate = { title: "Rate", value: (row) => row.flops_per_s, cell: (value) => `${flops(value)}/s` };
  return {
    title: "FLOP rates",
    rows: (count?.rates ?? []).map((row) => ({ ...row, key: joined(row.name, row.shapes) })),
    columns: [name("Operator"), main("Time", "seconds"), rate, calls, text("Inputs", "shapes")],
    note: `The longest in ${scope}. Operators with no formula take ${percent(count?.uncounted_share)} of operator time`,
  };
}

function timedTables(stream, openStep) {
  const { name, phase, text, time, main, calls, step } = COLUMNS;
  const totals = [main("Total", "total_s"), COLUMNS.share((row) => row.share ?? row.total_s / stream.wall_s)];
  const spread = [
    time("Mean", "mean_s"),
    time("Median", "p50_s"),
    time("p95", "p95_s"),
    time("p99", "p99_s"),
    time("Max", "max_s"),
    step("At step", "max_step", openStep),
  ];
  const timed = [...totals, calls, ...spread];
  // On a GPU, phases and callbacks come with its times, and the host's total is beside them.
  const host = stream.on_device ? [time("On host", "host_s")] : [];
  const [paced, hostOnly] = stream.on_device ? ["GPU time", "Host time"] : ["Time", "Time"];
  const everywhere = phasesOf(stream);
  return [
    {
      title: "Callbacks",
      rows: stream.callbacks ?? [],
      columns: [name("Callback"), text("Event", "event"), ...timed, ...host],
      note: `${paced} of each call, in all steps`,
    },
    {
      title: "Markers",
      rows: stream.markers ?? [],
      spans: everywhere,
      columns: [name("Marker"), ...timed],
      note: `${hostOnly} of each call, in any phase. It also counts in the phase around it`,
    },
    {
      title: "Phases",
      rows: Object.entries(stream.phases ?? {}).map(([name, row]) => ({ ...row, name, phase: name })),
      columns: [phase, ...totals, ...spread, ...host],
      note: `${paced} in each step`,
    },
    {
      title: "Other",
      rows: stream.other ?? [],
      spans: ["other"],
      columns: [name("Where"), ...timed],
      sumOf: (rows) => ({ name: "All of other", is_rest: true, total_s: d3.sum(rows, (row) => row.total_s) }),
      note: `${hostOnly} in no other phase`,
    },
    {
      title: "Compiles",
      rows: (stream.compiles ?? []).map((row, index) => ({ ...row, key: `compile ${index}` })),
      spans: everywhere,
      columns: [
        name("Reason", (row) => row.reason),
        main("Time", "seconds"),
        step("At step", "step", openStep),
      ],
      note: "Each time that torch.compile ran, in any phase",
    },
  ];
}

function tablesSection(go) {
  const { root, note, tools, body } = section("tables", "Breakdown");
  const tabs = segments("Table", choose);
  // Once the reader has used a table, one that a live update brings does not take its place.
  const table = sortableTable(() => (chosen = shownTitle));
  let [view, chosen, shownTitle] = [null, null, null];
  fill(tools, tabs.root);
  fill(body, table.root);

  function choose(title) {
    chosen = title;
    show(view);
  }

  function show(news) {
    view = news;
    const { stream, phase } = view;
    const tables = stream ? tablesOf(view, (key) => go.step(stream.name, stream.timelines[key])) : [];
    root.hidden = !tables.length;
    if (root.hidden) return;
    const isTelling = ({ title, spans, rows }) => {
      if (title === "Lines") return phase || rows[0].source; // only the user's own lines have their source
      if (title === "Modules") return rows.length > 1;
      return !phase || (title !== "Phases" && !(spans?.length > 2));
    };
    const shown = tables.find(({ title }) => title === chosen) ?? tables.find(isTelling) ?? tables.at(-1);
    shownTitle = shown.title;
    update(note, shown.note, phase && !shown.spans && [" · only ", phaseLabel(phase)]);
    tabs.show(
      tables.map(({ title }) => [title, title]),
      shown.title,
    );
    table.show(shown, view.key);
  }

  function showRow(title, name) {
    choose(title);
    table.showRow(name);
  }
  return { root, show, showRow };
}

function collectivesSection() {
  const { root, note, body } = section("collectives", "Collectives");
  const { name, count, time, main } = COLUMNS;
  const columns = [
    name("Collective"),
    count("Calls", "count"),
    time("Transfer", "transfer_s"),
    main("Wait", "wait_s"),
    count("Last rank", "last_rank"),
  ];
  const table = sortableTable();
  note.textContent =
    "In traced steps. Transfer is the shortest time on any rank; the rest is a wait for the last one";
  fill(body, table.root);

  function show({ page }) {
    const rows = (page.collectives ?? []).map((row) => ({ ...row, key: row.name }));
    root.hidden = !rows.length;
    if (rows.length) table.show({ title: "Collectives", rows, columns }, page.identity);
  }
  return { root, show };
}
