// The top of the page: what to fix, and each stream's time by phase.

function findingsCard() {
  const { root, note, body } = card("findings", "What to fix");

  // Settings, such as num_workers=4, stand out.
  const prose = (text) =>
    text.split(/\b([A-Za-z_]+=\w+)/).map((part, index) => (index % 2 ? el("code", {}, part) : part));

  function item(finding, page) {
    const callback = page.streams
      .flatMap((stream) => stream.callbacks ?? [])
      .find((row) => finding.subject?.startsWith(row.name));
    const phase = page.phases.includes(finding.subject) ? finding.subject : callback?.phase;
    const tag = page.streams.length > 1 && finding.stream && el("span.tag", {}, finding.stream);
    const [stake, meaning] = finding.seconds
      ? [duration(finding.seconds), "at stake"]
      : ["Risk", "no time lost yet"];
    return el(
      "li",
      { style: `--edge: var(--${phase ?? "profiler"})` },
      el("div.stake", {}, el("b", {}, stake), el("span.note", {}, meaning)),
      el(
        "div",
        {},
        el("h3", {}, finding.title, tag),
        el("p", {}, prose(finding.evidence)),
        el("p.advice", {}, el("b", {}, "Try"), el("span", {}, prose(finding.advice))),
      ),
    );
  }

  function show(page) {
    root.hidden = !page.findings.length && !hasSteps(page);
    note.textContent = page.findings.length > 1 ? "Largest first" : "";
    const list = el(
      "ol",
      {},
      page.findings.map((finding) => item(finding, page)),
    );
    fill(body, page.findings.length ? list : el("p.healthy", {}, page.without_findings));
  }
  return { root, show };
}

function phasesCard() {
  const { root, body } = card("phases", "Time by phase");

  function figure(value, label) {
    return el("span.figure", {}, el("b", {}, value), " ", label);
  }

  function block(stream) {
    const phases = Object.entries(stream.phases);
    const part = ([phase, row]) =>
      el(
        "div",
        {
          style: `flex-grow: ${1000 * row.share}; background: var(--${phase})`,
          onmouseleave: () => tooltip.hide(),
          onmousemove: (event) =>
            tooltip.show(event, {
              title: phaseLabel(phase),
              rows: [
                ["total", duration(row.total_s)],
                ["share", percent(row.share)],
                ["median a step", duration(row.p50_s)],
                ...(stream.on_device ? [["on the host", duration(row.host_s)]] : []),
              ],
            }),
        },
        el("span", {}, phase),
      );
    const entry = ([phase, row]) =>
      el(
        "li",
        {},
        phaseLabel(phase),
        el("b", {}, percent(row.share)),
        el("span.note", {}, duration(row.total_s)),
      );
    const wait = stream.data_wait;
    return el(
      "div.stream",
      {},
      el(
        "div.figures",
        {},
        el("h3", {}, stream.name),
        figure(integer(stream.steps), stream.steps === 1 ? "step" : "steps"),
        figure(duration(stream.wall_s), "in all"),
        stream.steps && [
          figure(duration(stream.step.p50_s), "median step"),
          figure(duration(stream.step.p99_s), "p99"),
        ],
      ),
      el("div.shares", {}, phases.map(part)),
      el("ul.legend", {}, d3.sort(phases, ([, row]) => -row.share).map(entry)),
      wait &&
        el(
          "p.note",
          {},
          stream.on_device ? "These are the GPU's times. " : "",
          `Of the wait for data, the GPU spent ${duration(wait.lost_s)} in data, and up to ${duration(wait.covered_s)} was covered by queued work.`,
        ),
    );
  }

  function show(page) {
    const timed = page.streams.filter((stream) => stream.phases);
    root.hidden = !timed.length;
    fill(body, timed.map(block));
  }
  return { root, show };
}
