// The first screen of a GPU run: what limits it, and how a step divides.

// By the keys of analysis/limit.py: each part's name, colour and meaning.
const STEP_PARTS = {
  kernels: ["computing", "kernel", "Kernels run"],
  communication: ["only communicating", "collective", "A collective runs, and no other kernel"],
  copies: ["only copying", "copy", "A pageable or blocking copy runs, and no kernel"],
  data: ["idle: data", "idle-data", "The host waits for a batch"],
  epoch_start: ["idle: epoch starts", "start-up", "An epoch waits for its first batch"],
  host_sync: ["idle: host sync", "idle-host_sync", "The host has waited for the GPU, and lost its lead"],
  launch: ["idle: launch", "idle-launch", "The host launches work too slowly"],
  host_code: ["idle: host code", "idle-host_code", "The host is busy with something else"],
  host: ["idle: host", "idle-launch", "The GPU's queue is about empty"],
  other: ["idle: other", "idle-other", "Queued work does not start, or a CUDA call takes long"],
  pauses: ["long steps and pauses", "checkpoint", "What rare long steps and the time between steps add"],
  profiler: ["profiler", "profiler", "An estimate of the slower launches after the first trace"],
  untraced: ["not traced", "idle-other", "No trace tells whether the GPU works"],
};
// The first three always have a tile, and the others if they matter.
const SIDES = {
  data: ["Data", "waiting for batches"],
  host: ["Host", "waiting for Python and launches"],
  kernels: ["Kernels", "computing"],
  communication: ["Communication", "not hidden by computing"],
  copies: ["Copies", "not hidden by computing"],
};
const NOTABLE_SIDE = 0.02;

function limitOf(page, stream) {
  return page.limits.find((limit) => limit.stream === stream?.name);
}

function limitSection() {
  const root = el("section", { id: "limit", tabindex: -1, hidden: "" });

  function tile(limit, key, title, value, meaning, share) {
    const marks = { "data-key": `${key} tile`, "data-is-limit": key === limit.name };
    const track = el("span.track", {}, el("i", { style: `width: ${100 * Math.min(1, share ?? 0)}%` }));
    return el("div.tile", marks, el("h4", {}, title), el("b", {}, value), track, el("p.note", {}, meaning));
  }

  function timeTiles(limit, whole, stream) {
    const shares = stream?.roofline?.shares;
    const bound = shares && (shares.compute > shares.memory ? "arithmetic" : "memory bandwidth");
    const isNear = shares && shares.compute + shares.memory > shares.far + shares.unknown;
    return Object.entries(SIDES).flatMap(([key, [title, meaning]], index) => {
      const seconds = limit.sides[key];
      if (index > 2 && !(seconds > NOTABLE_SIDE * whole)) return [];
      if (seconds == null) return tile(limit, key, title, "–", "not measured");
      const more = key === "kernels" && isNear ? `, mostly bound by ${bound}` : "";
      // A finding on plain traces gives the wait for data in all their steps.
      const isSummed = key === "data" && seconds > 0 && !stream.phases && stream.steps > 1;
      const inAll = isSummed ? `, ${duration(seconds * stream.steps)} in all steps` : "";
      const words = `${duration(seconds)} ${meaning}${more}${inAll}`;
      return tile(limit, key, title, percent(seconds / whole), words, seconds / whole);
    });
  }

  function memoryTile(limit, { memory, shortage }) {
    if (shortage) {
      const { held, asked } = shortage.parts;
      const words = [held && `${bytes(held)} held`, asked && `${bytes(asked)} more asked for`];
      return tile(limit, "memory", "Memory", "ran out", words.filter(Boolean).join(", "), 1);
    }
    if (!memory || memory.device === "cpu") return tile(limit, "memory", "Memory", "–", "not measured");
    const { peak_bytes: peak, limit_bytes: most } = memory;
    if (!most) return tile(limit, "memory", "Memory", bytes(peak), "at the peak");
    const words = `${bytes(peak)} of ${bytes(most)} at the peak`;
    return tile(limit, "memory", "Memory", percent(peak / most), words, peak / most);
  }

  function show({ page, stream }) {
    const limit = limitOf(page, stream) ?? page.limits[0];
    root.hidden = !limit;
    if (root.hidden) return;
    const own = page.streams.find(({ name }) => name === limit.stream);
    const whole = d3.sum(Object.values(limit.parts));
    const parts = Object.entries(STEP_PARTS).map(([key, [name, colour, note]]) => {
      const value = limit.parts[key] ?? 0;
      return { key, name, colour, note, value, share: value / whole };
    });
    const step = page.run ? "a typical step" : own?.steps ? "a traced step" : "the trace";
    const totals = figures([
      [limit.working_s, duration, "working"],
      [limit.idle_s, duration, "idle"],
      [own?.gpu?.kernels / (own?.traced_count || 1) || null, amount, "kernels launched"],
    ]);
    if (limit.working_s != null) totals.prepend(el("span.figure", {}, `The GPU in ${step}:`));
    const tag = page.streams.length > 1 && own && el("span.tag", {}, own.name);
    update(
      root,
      el("h2", {}, limit.headline, tag),
      el("p", {}, limit.evidence),
      whole > 0 && [
        el("div.tiles", {}, timeTiles(limit, whole, own), memoryTile(limit, page)),
        totals,
        shareBars(parts.filter(({ share }) => share >= 0.0005)),
      ],
    );
  }
  return { root, show };
}
