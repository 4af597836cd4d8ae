// Where the data comes from: parts of this file, or the routes of the TensorBoard tab. All are gzipped JSON.

const POLL_EVERY_MS = 2000;

function unpack(blob) {
  return new Response(blob.stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function embeddedSource(onPage) {
  const part = (name) => {
    const text = atob(document.getElementById(name).textContent);
    const bytes = new Uint8Array(text.length);
    for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
    return new Blob([bytes], { type: "application/gzip" });
  };
  unpack(part("page")).then(onPage);
  return {
    tools: [],
    drawing: (cycle) => unpack(part(`cycle-${cycle.id}`)),
    hasTrace: (cycle) => Boolean(document.getElementById(`trace-${cycle.id}`)),
    traceUrl: (cycle) => URL.createObjectURL(part(`trace-${cycle.id}`)),
  };
}

function servedSource(onPage) {
  let [choice, version, timer, turn] = [{}, "", 0, 0];
  const status = el("span.status", { role: "status" });
  const folders = picker("Folder", (folder) => choose({ folder }));
  const runs = picker("Run", (run) => choose({ folder: choice.folder, run }));
  const ranks = picker("Rank", (rank) => choose({ ...choice, rank }));
  const url = (route, query) => `${route}?${new URLSearchParams({ ...choice, ...query })}`;

  async function get(route, query) {
    const reply = await fetch(url(route, query));
    if (!reply.ok) throw new Error(`TensorBoard answered ${reply.status}.`);
    return reply;
  }

  function choose(chosen) {
    [choice, version] = [chosen, ""];
    tell("Loading");
    poll();
  }

  function tell(text) {
    status.textContent = status.dataset.state = text;
  }

  function show(page) {
    version = page.version;
    if (page.run) {
      const all = d3.sort([page.run, ...page.other_runs], (run) => -run.number);
      const named = all.map((run) => [run.number, `${run.number}: ${run.name}, ${moment(run.started)}`]);
      runs.show([["", "Newest"], ...named], choice.run ?? "", all.length > 1);
      ranks.show(
        page.run.ranks.map((rank) => [rank, String(rank)]),
        page.run.rank,
      );
    } else {
      [runs, ranks].forEach((control) => control.show([]));
    }
    onPage({ ...page, folder: choice.folder });
  }

  async function fetchNews(isCurrent) {
    const names = await (await get("folders")).json();
    if (!isCurrent()) return null;
    if (!names.includes(choice.folder)) [choice, version] = [{ folder: names[0] }, ""];
    folders.show(
      names.map((name) => [name, name]),
      choice.folder,
    );
    if (!names.length)
      return emptyPage("No run yet", "The log folder holds no run record. This page waits for one.");
    const reply = await get("page", { unless: version });
    return reply.status === 204 ? null : unpack(await reply.blob());
  }

  async function poll() {
    clearTimeout(timer);
    const [began, mine] = [performance.now(), ++turn];
    // TensorBoard keeps the frame of a tab that is not shown, with no width.
    if (!version || (!document.hidden && innerWidth)) {
      const isCurrent = () => mine === turn;
      const news = await fetchNews(isCurrent).catch((error) => error);
      if (!isCurrent()) return;
      tell(news instanceof Error ? "No answer" : news && version ? "Live" : "Up to date");
      if (news && !(news instanceof Error)) show(news);
    }
    // A long run takes a while to read; the server should not be kept at it.
    timer = setTimeout(poll, Math.max(POLL_EVERY_MS, 4 * (performance.now() - began)));
  }

  choose({});
  return {
    tools: [folders.root, runs.root, ranks.root, status],
    drawing: async (cycle) => unpack(await (await get("cycle", { id: cycle.id })).blob()),
    hasTrace: () => true,
    traceUrl: (cycle) => url("trace", { id: cycle.id }),
  };
}

function emptyPage(title, notice) {
  return { title, notices: [notice], streams: [], findings: [], cycles: [], other_runs: [], phases: [] };
}
