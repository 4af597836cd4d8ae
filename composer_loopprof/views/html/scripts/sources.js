// Where the data comes from: parts of this file, or the routes of the TensorBoard tab. All are gzipped JSON.
// A source tells `screen` of each new page and state.

const POLL_EVERY_MS = 2000;
const NO_RUN =
  "The log folder holds no run yet. This page waits for one. Links to folders are not followed: " +
  "if your runs are behind links, start TensorBoard on the folder that holds the runs themselves.";

function unpack(blob) {
  return new Response(blob.stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function embeddedSource(screen) {
  const part = (name) => {
    const text = atob(document.getElementById(name).textContent);
    const bytes = new Uint8Array(text.length);
    for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
    return new Blob([bytes], { type: "application/gzip" });
  };
  const ranks = picker("Rank", (rank) => address.go({ rank }));
  let [shownPart, ownRank] = [null, null];

  // The file has a page for its own rank, and one for each rank that a finding names.
  async function followAddress() {
    const other = `page-${address.chosen.rank}`;
    const name = document.getElementById(other) ? other : "page";
    if (name === shownPart) return;
    shownPart = name;
    const page = await unpack(part(name));
    ownRank ??= (name === "page" ? page : await unpack(part("page"))).rank;
    if (name !== shownPart) return;
    const note = page.made && `As it was on ${moment(page.made)}, when this file was made.`;
    const options = d3.sort([ownRank, ...page.other_ranks]).map((rank) => [String(rank), String(rank)]);
    ranks.show(options, String(page.rank));
    screen.showState(page.state && { ...page.state, note });
    screen.showPage({ ...page, own_rank: ownRank });
  }

  return {
    tools: [ranks.root, button("◐", () => theme.toggle(), { "aria-label": "Light or dark", title: "Light or dark" })],
    start() {
      address.listeners.push(followAddress);
      followAddress();
    },
    drawing: (cycle) => unpack(part(`cycle-${cycle.id}`)),
    hasTrace: (cycle) => Boolean(document.getElementById(`trace-${cycle.id}`)),
    traceUrl: (cycle) => URL.createObjectURL(part(`trace-${cycle.id}`)),
  };
}

function servedSource(screen) {
  const pickers = runPickers();
  let [query, version, timer, turn, heard] = [null, "", 0, 0, null];

  async function get(route, more = {}) {
    const reply = await fetch(`${route}?${query}&${new URLSearchParams(more)}`);
    if (!reply.ok) throw new Error(`TensorBoard answered ${reply.status}.`);
    return reply;
  }

  function followAddress() {
    const { folder = "", started = "", rank = "" } = address.chosen;
    const wanted = String(new URLSearchParams({ folder, started, rank }));
    if (wanted === query) return;
    [query, version] = [wanted, ""];
    pickers.show();
    screen.showLoading();
    poll();
  }

  async function fetchNews() {
    const folders = await (await get("folders")).json();
    if (!folders.includes(address.chosen.folder)) return { folders };
    const reply = await get("page", { unless: version });
    const page = reply.status === 204 ? null : await unpack(await reply.blob());
    return { folders, page, state: await unpack(await (await get("state")).blob()) };
  }

  function showNews({ folders, page, state }) {
    const { folder } = address.chosen;
    heard = new Date();
    pickers.show({ folders, ...page?.choices });
    if (!folder && folders.length) return address.go({ folder: folders[0] }, "replaceState");
    if (!folder) return showNothing(NO_RUN);
    if (!folders.includes(folder)) return showNothing(`The log folder has no run folder ${folder} now.`);
    screen.showState(state);
    if (!page) return;
    version = page.version;
    screen.showPage({ ...page, folder, title: page.run ? page.title : folder });
  }

  function showNothing(notice) {
    version = "";
    screen.showState(null);
    screen.showPage(emptyPage(address.chosen.folder, notice));
  }

  function showSilence() {
    if (!version) return showNothing("TensorBoard does not answer. This page keeps trying.");
    const sentence = `TensorBoard does not answer. This page is as it was on ${moment(heard)}.`;
    screen.showState({ name: "unknown", groups: [{ sentence, stack: [] }] });
  }

  async function poll() {
    clearTimeout(timer);
    const [began, mine, isFirst] = [performance.now(), ++turn, !version];
    const news = isInView() && (await fetchNews().catch((error) => error));
    if (mine !== turn) return;
    // A long run takes a while to read; the server should not be kept at it. A first reading is slow anyway.
    const busy = isFirst ? 0 : performance.now() - began;
    timer = setTimeout(poll, Math.max(POLL_EVERY_MS, 4 * busy));
    if (news instanceof Error) showSilence();
    else if (news) showNews(news);
  }

  return {
    tools: pickers.roots,
    start() {
      address.listeners.push(followAddress);
      followAddress();
    },
    drawing: async (cycle) => unpack(await (await get("cycle", { id: cycle.id })).blob()),
    hasTrace: () => true,
    traceUrl: (cycle) => `trace?${query}&id=${cycle.id}`,
  };
}

// TensorBoard keeps the frame of a tab that is not shown.
function isInView() {
  const frame = window.frameElement ?? document.body;
  return !document.hidden && frame.offsetHeight > 0 && getComputedStyle(frame).visibility === "visible";
}

function emptyPage(folder, notice) {
  const lists = { streams: [], findings: [], not_checked: [], cycles: [], other_runs: [], limits: [], waits: [] };
  return { ...lists, folder, title: folder ?? "No run yet", notices: [notice] };
}
