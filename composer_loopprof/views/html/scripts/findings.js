// What to fix, with the way to each finding's evidence, and what could not be checked.

// Settings, such as num_workers=4, and whatever is in backticks stand out.
function prose(text) {
  const tick = () => el("span.tick", {}, "`");
  const code = (part) => el("code", {}, part[0] === "`" ? [tick(), part.slice(1, -1), tick()] : part);
  return text.split(/(`[^`]+`|\b[A-Za-z_]+=\w+)/).map((part, index) => (index % 2 ? code(part) : part));
}

function leadsSomewhere({ table, name, section: id, rank }, page, stream) {
  // The tab can show any rank. A file has only the traces of the others.
  if (rank != null) return page.folder || page.cycles.some(isCycleOf(stream.name, rank));
  const sections = {
    timeline: page.cycles.some((cycle) => cycle.stream === stream.name),
    collectives: page.collectives?.length,
    lifetime: page.lifetime,
    ranks: stream.heat_map,
    steps: stream.series,
  };
  if (!table) return !id || sections[id];
  const rows = tablesOf({ stream }).find(({ title }) => title === table)?.rows ?? [];
  return rows.some((row) => name === undefined || row.name === name);
}

function findingsSection(go) {
  const root = el("section", { id: "findings", hidden: "" });

  function lead({ stream, phase }, { label, table, name, step, section: id, rank }) {
    if (rank != null) return link(label, () => go.rank(stream, rank));
    if (table) return link(label, () => go.row(stream, table, name));
    if (step) return link(label, () => go.step(stream, step));
    return link(label, () => (id ? go.section(stream, id) : go.phase(stream, phase)));
  }

  function stake({ seconds, expected_step_s: expected }) {
    const [amount, meaning] = seconds ? [duration(seconds), "at stake"] : ["Risk", "no time lost yet"];
    const hope = expected != null && el("span.note.expected", {}, `${duration(expected)} a step once fixed`);
    return el("div.stake", {}, el("b", {}, amount), el("span.note", {}, meaning), hope);
  }

  function item(finding, page) {
    const tag = page.streams.length > 1 && finding.stream && el("span.tag", {}, finding.stream);
    const { where, leads } = finding;
    const source = !finding.evidence.includes(finding.source) && finding.source;
    const stream = page.streams.find(({ name }) => name === finding.stream) ?? page.streams[0];
    const ways = leads
      .filter((one) => stream && leadsSomewhere(one, page, stream))
      .map((one) => lead({ ...finding, stream: stream.name }, one));
    return el(
      "li",
      {
        style: `--edge: var(--${finding.phase ?? "profiler"})`,
        "data-key": `${finding.kind} ${finding.subject}`,
      },
      stake(finding),
      el(
        "div",
        {},
        el("h3", {}, finding.title, tag),
        el("p.evidence", {}, prose(finding.evidence)),
        where &&
          el("div.where", {}, el("span.note", {}, placeInCode(where)), source && el("code", {}, source)),
        el("p.advice", {}, el("b", {}, "Try"), el("span", {}, prose(finding.advice))),
        ways.length > 0 && el("p.leads", {}, el("b", {}, "See"), el("span", {}, ways)),
      ),
    );
  }

  function show({ page }) {
    const items = page.findings.map((finding) => item(finding, page));
    root.hidden = !items.length && !(hasSteps(page) && page.without_findings);
    update(root, items.length ? el("ol", {}, items) : el("p", {}, page.without_findings));
  }
  return { root, show };
}

function notCheckedSection() {
  const { root, body } = section("not-checked", "Not checked");
  function show({ page }) {
    root.hidden = !page.not_checked.length || !hasSteps(page);
    update(
      body,
      el(
        "ul",
        {},
        page.not_checked.map((sentence) => el("li", {}, prose(sentence))),
      ),
    );
  }
  return { root, show };
}
