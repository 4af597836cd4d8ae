// The list of traced cycles and slowest steps, beside the timeline of the one that is open.

const isCycleOf = (stream, rank) => (cycle) => cycle.stream === stream && cycle.rank === rank;

function timelineSection(source, onFlame) {
  const { root, note, tools, body } = section("timeline", "Timeline");
  const zoom = zoomable(0.5);
  const selection = readout();
  const chart = spanChart(zoom, selection.show);
  const [list, message] = [el("nav", { "aria-label": "Cycles and slowest steps" }), el("p.empty")];
  const lines = sortableTable();
  const download = button("Download trace", save);
  // `isChosen` is whether the reader opened or used it, and not the page.
  const stateOf = remembered(() => ({ opened: null, isChosen: false }));
  let [view, state, entries] = [null, null, []];
  fill(tools, download, zoom.controls);
  fill(body, list, el("div.drawing", {}, message, selection.root, chart.root, lines.root));
  for (const type of ["pointerdown", "keydown", "wheel"])
    root.addEventListener(type, () => (state.isChosen = true), { passive: true });

  function save() {
    const { cycle } = state.opened;
    const name = cycle.file.split("/").pop();
    el("a", { href: source.traceUrl(cycle), download: name.replace(/(\.gz)?$/, ".gz") }).click();
  }

  function cycleEntry(cycle) {
    const hasRanks = view.page.cycles.some((other) => other.rank !== view.page.rank);
    const title = `${cycleTitle(cycle)}${hasRanks ? ` of rank ${cycle.rank}` : ""}`;
    const detail = joined(cycle.reason, cycle.partial && "partial", cycle.absence && "not opened here");
    return { key: cycle.id, group: "Traced cycles", title, detail, cycle };
  }

  function stepEntry(step, group) {
    return {
      key: `${step.epoch} ${step.step} ${Math.round(step.seconds * 1e6)}`,
      group,
      title: `${step.is_between ? "Between steps, at" : "Step"} ${integer(step.step)}`,
      time: duration(step.seconds),
      detail: joined(
        step.cause ?? `epoch ${step.epoch}`,
        step.where && placeInCode({ ...step.where, file: fileName(step.where.file) }),
        step.start_up && "start-up",
        step.traced && "traced",
      ),
      step,
    };
  }

  function renderList() {
    const { opened } = state;
    const item = (entry) => {
      const lines = [
        el("span", {}, entry.title, el("b", {}, entry.time)),
        el("span.note", { title: entry.detail }, entry.detail),
      ];
      return button(lines, () => open(entry), {
        "data-key": entry.key,
        "aria-pressed": entry.key === opened.key,
      });
    };
    const group = ([name, members]) =>
      el("div", { "data-key": name }, el("h4", {}, name), el("div.entries", {}, members.map(item)));
    // What is open stays listed, also once it is no longer among the slowest.
    const listed = entries.some(({ key }) => key === opened.key)
      ? entries
      : [...entries, { ...opened, group: "Open" }];
    update(list, d3.groups(listed, (entry) => entry.group).map(group));
    list.hidden = listed.length < 2 && !view.page.run;
  }

  function present(entry, { timeline, absence }) {
    update(message, absence && prose(absence));
    message.hidden = !absence;
    chart.root.hidden = zoom.controls.hidden = !timeline;
    download.hidden = !(timeline && entry.cycle && source.hasTrace(entry.cycle));
    const leftOut = timeline?.left_out && `the ${integer(timeline.left_out)} shortest spans are left out`;
    const isTooLarge = timeline && entry.cycle && download.hidden && "no room in this file for the download";
    const hint = timeline && "click a span or drag to zoom";
    note.textContent = joined(entry.title, entry.cycle?.file ?? entry.detail, leftOut, isTooLarge, hint);
    selection.show(null);
    if (timeline) chart.show(timeline, `${view.key} ${entry.key}`);
    showLines(entry.step);
  }

  function showLines(step) {
    if (!step?.lines?.length) return fill(lines.root);
    const table = linesTable(step.lines);
    table.columns[0] = { ...table.columns[0], title: `Lines in step ${integer(step.step)}` };
    lines.show({ ...table, title: "Lines in this step" }, view.key);
  }

  // Tells whether the entry is still the open one once it has been read.
  async function open(entry) {
    const [{ key }, { cycle, step }] = [view, entry];
    state.opened = entry;
    renderList();
    present(entry, step ?? { absence: cycle.absence || "Reading the trace…" });
    if (step || cycle.absence) return true;
    const drawing = await source.drawing(cycle).catch((error) => ({ absence: error.message }));
    if (view.key !== key || state.opened !== entry) return false;
    present(entry, drawing);
    if (drawing.flame) onFlame(key, entry.title, drawing);
    return true;
  }

  // Opens the cycle that traced a step, zoomed to it, or else what the record has of the step.
  async function showStep(step) {
    const hasStep = ({ cycle }) =>
      cycle?.rank === view.page.rank && !cycle.absence && cycle.first <= step.step && step.step <= cycle.last;
    // Where numbers repeat, as in an evaluator, a cycle may hold another step of that number.
    const traced = !step.is_between && view.stream.series?.first != null && entries.find(hasStep);
    const own = stepEntry(step, "Open");
    const isNamesake = (entry) => entry.step?.step === step.step && entry.step.epoch === step.epoch;
    state.isChosen = true;
    root.hidden = false;
    const listed = (!step.is_between && entries.find(isNamesake)) || own;
    const opening = open(traced || listed);
    reveal(root);
    if (!(await opening)) return;
    if (traced) chart.zoomToSpan(`step ${step.step}`);
    showLines(listed.step);
    reveal(root);
  }

  // Opens the shown rank's newest cycle, at the longest gap of a kind.
  async function showGap(kind) {
    const entry = entries.find(({ cycle }) => cycle?.rank === view.page.rank && !cycle.absence);
    state.isChosen = true;
    if (!entry || !(await open(entry))) return;
    reveal(root);
    if (!chart.root.hidden) chart.zoomToGap(kind);
  }

  function show(news) {
    const isSameStream = news.key === view?.key;
    [view, state] = [news, stateOf(news.key)];
    const cycles = view.page.cycles.filter((cycle) => cycle.stream === view.stream?.name);
    entries = [
      ...d3.sort(cycles, (cycle) => cycle.rank !== view.page.rank).map(cycleEntry),
      ...(view.stream?.slowest_steps ?? []).map((step) => stepEntry(step, "Slowest steps")),
    ];
    root.hidden = !entries.length;
    if (root.hidden) return;
    const first = entries.find((entry) => !entry.cycle?.absence) ?? entries[0];
    // A run's first cycle takes the place of a slow step, unless the reader is at that.
    const wanted = state.isChosen || state.opened?.cycle || !first.cycle ? (state.opened ?? first) : first;
    if (isSameStream && wanted === state.opened) renderList();
    else open(wanted);
  }
  return { root, show, showStep, showGap };
}
