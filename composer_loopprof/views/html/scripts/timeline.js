// The list of traced cycles and slowest steps, beside the timeline of the one that is open.

function timelineCard(source, onFlame) {
  const { root, note, tools, body } = card("timeline", "Timeline");
  const zoom = zoomable(0.5);
  const chart = spanChart(zoom);
  const [list, message] = [el("nav", { "aria-label": "Cycles and slowest steps" }), el("p.empty")];
  const download = button("Download trace", save);
  let [entries, opened, lastCycle] = [[], null, null];
  fill(tools, download, zoom.controls);
  fill(body, list, el("div.viewer", {}, message, chart.root));

  function save() {
    const name = opened.cycle.file
      .split("/")
      .pop()
      .replace(/(\.gz)?$/, ".gz");
    el("a", { href: source.traceUrl(opened.cycle), download: name }).click();
  }

  function cycleEntry(cycle, page) {
    const rank = page.run?.world_size > 1 && `rank ${cycle.rank}`;
    const detail = joined(
      rank,
      cycle.reason,
      cycle.partial && "partial",
      cycle.absence && "cannot be opened",
    );
    return { key: cycle.id, group: "Traced cycles", title: cycleTitle(cycle), detail, cycle };
  }

  function slowEntry(slow) {
    const [title, time] = [`Step ${integer(slow.step)}`, duration(slow.seconds)];
    const detail = joined(slow.cause, slow.start_up && "start-up", slow.traced && "traced");
    return {
      key: `${slow.epoch} ${slow.step} ${slow.seconds}`,
      group: "Slowest steps",
      title,
      time,
      detail,
      slow,
    };
  }

  function renderList() {
    const item = (entry) =>
      button(
        [
          el("span", {}, entry.title, el("b", {}, entry.time)),
          el("span.note", { title: entry.detail }, entry.detail),
        ],
        () => open(entry),
        {
          "data-key": entry.key,
        },
      );
    const groups = d3
      .groups(entries, (entry) => entry.group)
      .map(([name, members]) => [name, members.map(({ key }) => key)]);
    refill(list, groups, ([name]) =>
      el(
        "div",
        {},
        el("h3", {}, name),
        el("div.entries", {}, entries.filter((entry) => entry.group === name).map(item)),
      ),
    );
    list
      .querySelectorAll("button")
      .forEach((node) => node.setAttribute("aria-pressed", node.dataset.key === opened.key));
  }

  function present(entry, { timeline, absence }) {
    message.textContent = absence ?? "";
    message.hidden = !absence;
    chart.root.hidden = zoom.controls.hidden = !timeline;
    download.hidden = !(timeline && entry.cycle && source.hasTrace(entry.cycle));
    const leftOut = timeline?.left_out && `the ${integer(timeline.left_out)} shortest spans are left out`;
    const isTooLarge = timeline && entry.cycle && download.hidden && "no room in this file for the download";
    note.textContent = joined(
      entry.title,
      entry.cycle?.file ?? entry.detail,
      leftOut,
      isTooLarge,
      timeline && "click a span or drag to zoom",
    );
    if (timeline) chart.show(timeline);
  }

  async function open(entry) {
    opened = entry;
    renderList();
    const { cycle, slow } = entry;
    if (slow) return present(entry, slow);
    present(entry, { absence: cycle.absence || "Reading the trace…" });
    if (cycle.absence) return;
    lastCycle = entry;
    const drawing = await source.drawing(cycle).catch((error) => ({ absence: error.message }));
    if (opened === entry) present(entry, drawing);
    if (lastCycle === entry && drawing.flame) onFlame(entry.title, drawing.flame);
  }

  function show(page, stream, isSameStream) {
    const cycles = page.cycles.filter((cycle) => cycle.stream === stream?.name);
    entries = [
      ...cycles.map((cycle) => cycleEntry(cycle, page)),
      ...(stream?.slowest_steps ?? []).map(slowEntry),
    ];
    root.hidden = !entries.length;
    list.hidden = !page.run;
    // What the reader has open stays, unless it is a slow step and the run's first cycle has just come.
    const isFirstCycle = cycles.length && !list.signature?.includes("Traced cycles");
    if (!isSameStream) opened = lastCycle = null;
    if (root.hidden) return;
    if (opened && !isFirstCycle) renderList();
    else open(entries.find((entry) => !entry.cycle?.absence) ?? entries[0]);
  }
  return { root, show };
}
