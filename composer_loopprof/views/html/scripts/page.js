// The page as a whole. A card has a `root` and a `show`, which is called again whenever there is news.

function start() {
  const isServed = !document.getElementById("page");
  theme.follow(isServed ? window.frameElement?.ownerDocument.body : null);
  const source = (isServed ? servedSource : embeddedSource)(showPage);

  const [title, facts, notices, footer] = [el("h1"), el("p.note"), el("div.notices"), el("footer")];
  const streams = segments("Stream", (name) => showStream(name));
  const streamBar = el("div.stream-bar", { hidden: "" }, el("span", {}, "Stream"), streams.root);
  const overview = [findingsCard(), phasesCard()];
  const flame = flameCard();
  // The flame graph comes first, because the timeline tells it of the cycle that it opens.
  const [steps, ranks, tables, timeline] = [
    stepsCard(),
    ranksCard(),
    tablesCard(),
    timelineCard(source, flame.showCycle),
  ];
  const details = [steps, ranks, tables, flame, timeline];
  let [page, chosen, shownKey] = [null, null, null];

  function showPage(news) {
    page = news;
    title.textContent = page.title;
    facts.textContent = runFacts(page);
    const isEmpty = page.run && !hasSteps(page);
    fill(
      notices,
      [...page.notices, isEmpty && "No step has been timed."]
        .filter(Boolean)
        .map((line) => el("p", {}, line)),
    );
    fill(
      footer,
      footnotes(page, isServed).map((line) => el("p.note", {}, line)),
    );
    overview.forEach((part) => part.show(page));
    showStream(chosen);
  }

  function showStream(name) {
    const stream = page.streams.find((other) => other.name === name) ?? page.streams[0];
    const key = JSON.stringify([page.folder, page.run?.number, page.run?.rank, stream?.name]);
    chosen = name;
    streamBar.hidden = page.streams.length < 2;
    streams.show(
      page.streams.map((other) => [other.name, other.name]),
      stream?.name,
    );
    details.forEach((part) => part.show(page, stream, key === shownKey));
    shownKey = key;
  }

  const roots = (parts) => parts.map((part) => Object.assign(part.root, { hidden: true }));
  const logo = el("span.logo", {}, ["data", "forward", "backward", "optimizer"].map(swatch));
  const themeButton =
    !isServed && button("◐", () => theme.toggle(), { "aria-label": "Light or dark", title: "Light or dark" });
  const masthead = el(
    "header.masthead",
    {},
    el("div", {}, el("p.brand", {}, logo, "loopprof"), title, facts),
    el("div.tools", {}, source.tools, themeButton),
  );
  const main = el(
    "main",
    {},
    masthead,
    notices,
    roots(overview),
    el("div", {}, streamBar, roots(details)),
    footer,
  );
  document.querySelector(".without-scripts").replaceWith(main, tooltip.root);
  addEventListener("scroll", () => tooltip.hide(), { passive: true });
}

function hasSteps({ run, streams }) {
  return streams.some((stream) => stream.steps || !run); // a lone trace need not mark its steps
}

function runFacts({ run, streams }) {
  if (!run) return streams.length ? `A trace of ${counted(streams[0].steps, "step")}` : "";
  const { gpu, cpu, cores, torch } = run.machine;
  return joined(
    moment(run.started),
    run.host,
    gpu ?? (cpu && `${cpu}, ${counted(cores ?? 0, "core")}`),
    torch && `torch ${torch}`,
    run.world_size > 1 && `rank ${run.rank} of ${integer(run.world_size)}`,
    run.attempts > 1 && counted(run.attempts, "attempt"),
  );
}

function footnotes({ overhead: cost, other_runs: others, unlisted_cycles: unlisted }, isServed) {
  return [
    cost?.share != null &&
      `The profiler cost ${duration(cost.total_s)} (${percent(cost.share)}): ${duration(cost.saving_s)} to start and save traces, ` +
        (cost.traced_steps_s == null ? "" : `${duration(cost.traced_steps_s)} in slower traced steps, `) +
        `and about ${duration(cost.timing_s)} to time every step.`,
    cost?.slower_after_cycle &&
      `Steps stayed ${percent(cost.slower_after_cycle)} slower after the first cycle.`,
    unlisted && `The run has ${counted(unlisted, "further trace")}; the report as JSON lists them all.`,
    !isServed &&
      others.length &&
      `The folder has ${counted(others.length, "other run")}; choose one with --run.`,
  ].filter(Boolean);
}
