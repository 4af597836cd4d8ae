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
  const code = [linesTable(stream.hot_lines, stream.steps), modulesTable(stream, phase)];
  const described = stream.tables.map((table) => sectionTable(table, openStep));
  return [kernels, ...code, operators, ...timedTables(stream, openStep), ...described]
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
  const { name, text, phase, main, calls, time } = COLUMNS;
  const mean = { ...time("Mean"), value: (row) => (row.is_rest ? null : row.self_s / row.count) };
  const table = (title, first, last, rows = [], note) => ({
    title,
    rows,
    note: `${note}, added up over ${stream.traced_scope}`,
    columns: [first, main("Self time", "self_s"), phase, calls, mean, ...last],
    sumOf: (shown) => ({
      name: "All",
      is_rest: true,
      self_s: d3.sum(shown, (row) => row.self_s),
      count: d3.sum(shown, (row) => row.count),
    }),
  });
  const kernel = name("Operator and kernel", (row) => joined(row.operator, row.short_name ?? row.name));
  return [
    table("Kernels", kernel, [text("Mostly in", "module")], stream.kernels, "Time on the GPU"),
    table("Operators", name("Operator"), [], stream.operators, "Time on the host, on all its threads"),
  ];
}

// The lines of one step have no `steps`.
function linesTable(lines = [], steps = 0) {
  const { name, phase, text } = COLUMNS;
  const estimate = (title, value) => ({ title, value, cell: (time) => (time ? `≈ ${duration(time, 2)}` : "0 s") });
  // A count of random samples is off by about its root.
  const doubt = (count) => [integer(count), el("span.note", {}, ` ±${Math.round(100 / Math.sqrt(count))}%`)];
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
  const place = name("Line", (row) => placeInCode({ ...row, file: fileName(row.file) }));
  return {
    title: "Lines",
    rows: lines.map(line),
    columns: [
      place,
      { ...estimate("Time", (row) => row.seconds), isDefault: true },
      ...(steps ? [estimate("A step", (row) => row.seconds / steps)] : []),
      { title: "Samples", value: (row) => row.samples, cell: doubt },
      estimate("Waiting", (row) => row.waiting_s),
      phase,
      text("Process", "process"),
    ],
    note: "Estimated from stack samples of all steps. A worker's time is the part that the loop waited for",
  };
}

// With a phase, the modules are ranked by their time in it.
function modulesTable({ modules, gpu }, phase) {
  const { name, text, time, main } = COLUMNS;
  const names = new Set(modules.map((row) => row.name));
  const above = (path) => path.slice(0, Math.max(0, path.lastIndexOf(".")));
  const parentOf = (path) => (path ? (names.has(above(path)) ? above(path) : parentOf(above(path))) : null);
  const timeOf = (row) => (phase ? row[`${phase}_s`] : row.forward_s + row.backward_s);
  const rows = modules.map((row) => ({ ...row, total_s: timeOf(row) }));
  const largest = d3.max(rows, (row) => row.total_s);
  const work = { title: "Work", value: (row) => row.flops || null, cell: flops };
  const inBoth = [time("Forward", "forward_s"), time("Backward", "backward_s"), work];
  return {
    title: "Modules",
    isTree: true,
    spans: ["forward", "backward"],
    rows: rows.map((row) => ({
      ...row,
      key: row.name,
      parent: parentOf(row.name),
      startsOpen: row.total_s > largest / 3,
    })),
    columns: [
      name("Module", (row) => row.name.slice(row.parent ? row.parent.length + 1 : 0) || "(the model)"),
      main(phase ? capitalized(phase) : "Total", "total_s"),
      COLUMNS.share((row) => row.total_s / largest),
      ...(phase ? [] : inBoth),
      text("Type", "type"),
    ],
    note: `${gpu ? "GPU time" : "Time"} in ${phase ? `${phase} of ` : ""}one traced step, children included`,
  };
}

// A table that a section of the report describes, or a finding's own: see analysis/tables.py and evidence.py.
function sectionTable({ title, columns: [first, ...others], rows, rank_by: rankBy, note, total }, openStep) {
  const { name, text, time, count, step } = COLUMNS;
  const written = (cell) => (title, key) => ({ title, value: (row) => row[key], cell });
  const byUnit = {
    text,
    count,
    seconds: time,
    share: written((share) => percent(share)),
    step: (title, key) => step(title, key, openStep),
    flops_per_s: written((rate) => `${flops(rate)}/s`),
  };
  const column = ({ title, key, unit }) => ({
    ...byUnit[unit](capitalized(title), key),
    isDefault: key === rankBy,
  });
  // A row's key must last through a live update, which may reorder the rows, and rows may share a name.
  const seen = new Map();
  const keyed = (row) => {
    const name = row[first.key];
    seen.set(name, (seen.get(name) ?? 0) + 1);
    return { ...row, name, key: `${name} ${seen.get(name)}` };
  };
  return {
    title,
    note: note.replace(/\.$/, ""),
    rows: rows.map(keyed),
    total: total && keyed(total),
    columns: [name(capitalized(first.title)), ...others.map(column)],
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
  const [mainClock, hostOnly] = stream.on_device ? ["GPU time", "Host time"] : ["Time", "Time"];
  const everywhere = phasesOf(stream);
  return [
    {
      title: "Callbacks",
      rows: stream.callbacks ?? [],
      columns: [name("Callback"), text("Event", "event"), ...timed, ...host],
      note: `${mainClock} of each call, in all steps`,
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
      note: `${mainClock} in each step`,
    },
    {
      title: "Other",
      rows: stream.other ?? [],
      spans: ["other"],
      columns: [name("Where"), ...timed],
      sumOf: (rows) => ({ name: "All of other", is_rest: true, total_s: d3.sum(rows, (row) => row.total_s) }),
      note: `${hostOnly} in no other phase`,
    },
  ];
}

function tablesSection(go) {
  const { root, note, tools, body } = section("tables", "Breakdown");
  const tabs = segments("Table", choose);
  // Once the reader has used a table, one that a live update brings does not take its place.
  const table = sortableTable(() => (chosen = shownTitle));
  let [view, chosen, shownTitle, own] = [null, null, null, null];
  fill(tools, tabs.root);
  fill(body, table.root);

  function choose(title) {
    chosen = title;
    show(view);
  }

  function show(news) {
    view = news;
    const { stream, phase } = view;
    const openStep = (key) => go.step(stream.name, stream.timelines[key]);
    const tables = stream ? tablesOf(view, openStep) : [];
    if (own?.key === view.key && !phase) tables.push(sectionTable(own.table, openStep));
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
    if (name === undefined) reveal(root);
    else table.showRow(name);
  }

  // A finding's own table joins the others until the next finding's takes its place.
  function showOwn(shown) {
    own = { table: shown, key: view.key };
    choose(shown.title);
    reveal(root);
    single(root.querySelector("tfoot tr"));
  }
  return { root, show, showRow, showOwn };
}
