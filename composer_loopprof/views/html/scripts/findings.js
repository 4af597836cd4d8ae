// What to fix, with the way to each finding's evidence, and what could not be checked.

// Settings, such as num_workers=4, and whatever is in backticks stand out.
function prose(text) {
  const tick = () => el("span.tick", {}, "`");
  const code = (part) => el("code", {}, part[0] === "`" ? [tick(), part.slice(1, -1), tick()] : part);
  return text.split(/(`[^`]+`|\b[A-Za-z_]+=\w+(?::\w+)?)/).map((part, index) => (index % 2 ? code(part) : part));
}

// Whether the page has what a lead points at: see leads.py.
function leadsSomewhere(lead, page, stream) {
  const { table, name, section: id, counter, flame, phase, gap, rank = page.rank } = lead;
  // The tab can show any rank. A file has those that its findings name.
  const isShown = rank === page.rank;
  if (!isShown && !(page.folder ? page.ranks : [page.own_rank, ...page.other_ranks]).includes(rank)) return false;
  if (gap != null) return page.cycles.some((cycle) => isCycleOf(stream?.name, rank)(cycle) && !cycle.absence);
  if (!isShown && table) return true;
  if (counter) return stream?.counters?.[counter]?.y.some(Boolean);
  if (flame) return stream?.flames.some(({ title }) => title === flame);
  if (id) {
    const limit = limitOf(page, stream);
    return {
      limit: limit && (lead.key !== "idle" || limit.sides.host > 0),
      lifetime: page.lifetime,
      memory: page.memory,
      shortage: page.shortage,
      waits: page.waits.length,
      state: page.state,
      phases: stream?.phases,
      ranks: stream?.heat_map,
      roofline: stream?.roofline_plot,
      steps: stream?.series,
    }[id];
  }
  if (!table) return stream && (!phase || Boolean(stream.phases?.[phase]));
  const rows = (stream && tablesOf({ stream, phase }).find(({ title }) => title === table)?.rows) ?? [];
  return rows.some((row) => name === undefined || row.name === name);
}

function findingsSection(go) {
  const root = el("section", { id: "findings", hidden: "" });

  function stake({ seconds, is_cost_known: isKnown, is_fatal: isFatal, expected_step_s: expected }) {
    const risk = isFatal ? ["Fatal", "it stops the job"] : ["Risk", "no time lost yet"];
    const withoutSeconds = isKnown ? risk : ["Unknown", "cost not measured"];
    const [amount, meaning] = seconds ? [duration(seconds), "at stake"] : withoutSeconds;
    const hope = expected != null && el("span.note.expected", {}, `${duration(expected)} a step once fixed`);
    return el("div.stake", {}, el("b", {}, amount), el("span.note", {}, meaning), hope);
  }

  function item(finding, page) {
    const tag = page.streams.length > 1 && finding.stream && el("span.tag", {}, finding.stream);
    const { where, leads } = finding;
    const source = !finding.evidence.includes(finding.source) && finding.source;
    const stream = page.streams.find(({ name }) => name === finding.stream) ?? page.streams[0];
    const ways = leads
      .filter((lead) => leadsSomewhere(lead, page, stream))
      .map((lead) => link(lead.label, () => go.lead(stream?.name, lead)));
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
    root.hidden = !items.length && !((hasSteps(page) || page.about) && page.without_findings);
    update(root, items.length ? el("ol", {}, items) : el("p", {}, page.without_findings));
  }
  return { root, show };
}

function notCheckedSection() {
  const { root, body } = section("not-checked", "Not checked");
  function show({ page }) {
    root.hidden = !page.not_checked.length || !(hasSteps(page) || page.about);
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
