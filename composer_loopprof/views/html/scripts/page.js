// The page as a whole, in the order of the reader's questions: is it alive, what should I fix, where does
// the time go, show me.
//
// A section has a `root`, and a `show(view)` that is called again whenever there is news. A view is the
// `page`, the chosen `stream` and `phase`, and a `key` that is the same for as long as it shows one stream
// of one rank of one run. Sections lead to each other through `go`.

function start() {
  const isServed = !document.getElementById("page");
  const outer = isServed && window.frameElement ? parent : window;
  address.follow(/^(https?|file):$/.test(outer.location.protocol) ? outer : null);
  theme.follow(outer === window ? null : outer.document.body);

  const go = {
    phase(stream, phase) {
      address.go({ stream, phase });
      reveal(tables.root);
    },
    step(stream, step) {
      go.lead(stream, { step });
    },
    // Follows one of a finding's leads, once the page is that of the lead's rank.
    lead(stream, lead) {
      const { rank = view.page.rank } = lead;
      const phase = lead.phase ?? (lead.table || lead.own || lead.flame ? "" : (view.phase ?? ""));
      const isThere = rank === view.page.rank;
      awaited = isThere ? null : lead;
      const isMove = !isThere || stream !== view.stream?.name || phase !== (view.phase ?? "");
      const changes = isThere ? { stream, phase } : { stream, phase, rank: String(rank) };
      address.go(changes, isMove ? "pushState" : "replaceState");
      if (isThere) arriveAt(lead);
    },
  };

  function arriveAt({ table, name, own, step, gap, counter, flame: graph, section: id, key }) {
    single(null);
    if (own) return tables.showOwn(own);
    if (table) return tables.showRow(table, name);
    if (step) return timeline.showStep(step);
    if (gap != null) return timeline.showGap(gap);
    if (graph) return flame.showGraph(graph);
    if (!counter && !id) return reveal(tables.root);
    const place = counter ? document.querySelector(`[data-counters~="${counter}"]`) : document.getElementById(id);
    const scope = place.querySelector(`.stream[data-key="${CSS.escape(view.stream?.name)}"]`) ?? place;
    reveal(place, counter ? "center" : "start");
    single(counter ? place : scope.querySelector(`[data-key="${key}"]`));
  }
  const state = stateBanner();
  const source = (isServed ? servedSource : embeddedSource)({ showPage, showLoading, showState: state.show });
  const [tables, flame] = [tablesSection(go), flameSection()];
  const timeline = timelineSection(source, flame.showCycle);
  const chapters = [
    chapter(null, [limitSection()]),
    chapter("What to fix", [findingsSection(go), waitsSection(), notCheckedSection()]),
    chapter("Where the time goes", [
      phasesSection(go),
      kernelClassesSection(),
      rooflineSection(),
      lifetimeSection(),
      stepsSection(go),
      ranksSection(),
      tables,
    ]),
    chapter("Where the memory goes", [shortageSection(), memorySection()]),
    chapter("Up close", [flame, timeline]),
  ];
  const bar = navigationBar(chapters);
  const [title, facts, notices, footer] = [el("h1"), el("p.note"), el("div.notices"), el("footer")];
  const logo = el("span.logo", {}, ["data", "forward", "backward", "optimizer"].map(swatch));
  const heading = el("div.heading", {}, el("p.brand", {}, logo, "loopprof"), title, facts);
  const masthead = el("header.masthead", {}, heading, el("div.tools", {}, source.tools));
  const content = el(
    "div.content",
    {},
    state.root,
    notices,
    bar.root,
    chapters.map(({ root }) => root),
    footer,
  );
  const main = el("main", {}, masthead, content);
  let [view, awaited] = [null, null];

  // What is on the page is another run's, so it is hidden until the chosen one has come.
  function showLoading() {
    main.setAttribute("aria-busy", true);
    [title.textContent, facts.textContent] = [address.chosen.folder ?? "", "Loading…"];
  }

  function showPage(page) {
    const paragraphs = (tag, lines) => lines.filter(Boolean).map((line) => el(tag, {}, line));
    main.removeAttribute("aria-busy");
    update(title, page.title);
    update(facts, runFacts(page));
    update(
      notices,
      paragraphs("p", [...page.notices, page.run && !hasSteps(page) && "No step has been timed."]),
    );
    update(footer, paragraphs("p.note", footnotes(page, isServed)));
    showView(page);
    const lead = awaited;
    awaited = null;
    if (lead && lead.rank === page.rank) arriveAt(lead);
  }

  function showView(page) {
    const stream = page.streams.find(({ name }) => name === address.chosen.stream) ?? page.streams[0];
    const phase = phasesOf(stream).find((name) => name === address.chosen.phase);
    view = { page, stream, phase, key: JSON.stringify([page.folder, page.identity, stream?.name]) };
    if (page.folder) outer.document.title = document.title = `${page.folder} · loopprof`;
    chapters.forEach((part) => part.show(view));
    bar.show(view);
  }

  document.querySelector(".without-scripts").replaceWith(main, tooltip.root);
  addEventListener("scroll", () => tooltip.followScroll(), { passive: true, capture: true });
  addEventListener("keydown", ({ key }) => key === "Escape" && tooltip.hide());
  address.listeners.push(() => view && showView(view.page));
  source.start();
}

function chapter(title, sections) {
  const roots = sections.map(({ root }) => root);
  const root = el("article", { tabindex: -1, hidden: "" }, title && el("h2", {}, title), roots);
  function show(view) {
    root.hidden = false; // a chart measures itself as it is shown
    sections.forEach((part) => part.show(view));
    root.hidden = roots.every(({ hidden }) => hidden);
  }
  return { root, title, show };
}

function navigationBar(chapters) {
  const links = el("div.chapters");
  const streams = segments("Stream", (stream) => address.go({ stream }));
  const phases = picker("Phase", (phase) => address.go({ phase }));
  const root = el("nav.bar", { "aria-label": "Page", hidden: "" }, links, streams.root, phases.root);

  function show({ page, stream, phase }) {
    const present = chapters.filter((part) => part.title && !part.root.hidden);
    root.hidden = !stream;
    update(
      links,
      present.map((part) => link(part.title, () => reveal(part.root))),
    );
    streams.show(
      page.streams.map(({ name }) => [name, name]),
      stream?.name,
    );
    phases.show([["", "All"], ...phasesOf(stream).map((name) => [name, name])], phase ?? "");
    phases.root.classList.toggle("active", Boolean(phase));
  }
  return { root, show };
}

function phasesOf(stream) {
  const traced = (stream?.operators ?? []).map((row) => row.phase).filter(Boolean);
  return [...new Set([...Object.keys(stream?.phases ?? {}), ...traced])];
}

function hasSteps({ run, streams }) {
  return streams.some((stream) => stream.steps || !run); // a lone trace need not mark its steps
}

function runFacts({ run, streams: [trace], folder, about }) {
  if (about) return about;
  if (!run) {
    const rank = trace?.ranks.length > 1 && `rank ${trace.rank} of ${integer(trace.ranks.length)} read`;
    const steps = trace?.steps ? counted(trace.steps, "traced step") : "No steps are marked";
    return trace && joined(steps, trace.roofline?.card, rank);
  }
  const { gpu, cpu, cores, torch } = run.machine;
  return joined(
    folder !== "." && folder,
    moment(run.started),
    run.host,
    gpu ?? (cpu && `${cpu}, ${counted(cores ?? 0, "core")}`),
    torch && `torch ${torch}`,
    run.world_size > 1 && `rank ${run.rank} of ${integer(run.world_size)}`,
    run.attempts > 1 && counted(run.attempts, "attempt"),
  );
}

function footnotes({ overhead: cost, other_runs: others, unlisted_cycles: unlisted, ranks = [] }, isServed) {
  const costs = [
    [cost?.saving_s, "to start and save traces"],
    [cost?.traced_steps_s, "in slower traced steps"],
    [cost?.after_tracing_s, "in slower launches after the first trace (an estimate)"],
    [cost?.start_and_end_s, "to start up and to finish its files"],
    [cost?.sampling_s, "to sample stacks"],
  ].flatMap(([seconds, purpose]) => (seconds == null ? [] : `${duration(seconds)} ${purpose}, `));
  return [
    cost?.share != null &&
      `The profiler cost ${duration(cost.total_s)} (${percent(cost.share)}): ${costs.join("")}` +
        `and about ${duration(cost.timing_s)} to time every step.`,
    cost?.slower_after_cycle &&
      `Steps stayed ${percent(cost.slower_after_cycle)} slower after the first cycle.`,
    unlisted && `The run has ${counted(unlisted, "further trace")}; the report as JSON lists them all.`,
    !isServed &&
      others.length &&
      `The folder has ${counted(others.length, "other run")}; choose one with --run.`,
    !isServed &&
      ranks.length > 1 &&
      "This file has one rank, and those that its findings name. Choose another with --rank, or in the TensorBoard tab.",
  ];
}
