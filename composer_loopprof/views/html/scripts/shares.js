// Wholes and their parts, as bars: the GPU's time, each stream's phases, and the job's life.

const IDLE_CAUSES = {
  data: ["idle: data", "The host waited for a batch"],
  host_sync: ["idle: host sync", "The host had waited for the GPU, and lost its lead"],
  launch: ["idle: launch", "The host launched work too slowly"],
  host_code: ["idle: host code", "The host was busy with something else"],
  other: ["idle: other", "Queued work did not start, or a CUDA call took long"],
};
const LIFETIME_PARTS = {
  start_up: ["start-up", "start-up"],
  compile: ["compiling", "compile"],
  steps: ["steps", "useful"],
  repeated: ["repeated steps", "collection"],
  evaluation: ["evaluation", "work"],
  checkpoint: ["checkpoints", "checkpoint"],
  downtime: ["downtime", "profiler"],
  other: ["other", "other"],
};

// A part is {name, colour, seconds, share}, and may have a `note`, more `rows` for its tooltip, and an `onclick`.
function shareBars(parts) {
  const piece = ({ name, colour, seconds, share, note, rows = [], onclick }) => {
    const facts = [["total", duration(seconds)], ["share", percent(share)], ...rows];
    const attributes = {
      style: `flex-grow: ${1000 * share}; background: var(--${colour})`,
      "data-colour": colour,
      onmousemove: (event) => tooltip.show(event, { title: name, note, rows: facts }),
      onmouseleave: () => tooltip.hide(),
      onclick,
    };
    return el(onclick ? "div.leads-on" : "div", attributes, el("span", {}, name));
  };
  const entry = ({ name, colour, seconds, share, note, onclick, isChosen }) => {
    const label = [swatch(colour), name];
    return el(
      "li",
      { "data-key": name, title: note },
      onclick ? link(label, onclick, { "aria-pressed": isChosen }) : el("span.phase", {}, label),
      el("b", {}, percent(share)),
      el("span.note", {}, duration(seconds)),
    );
  };
  const legend = d3.sort(parts, (part) => -part.share).map(entry);
  return [el("div.shares", {}, parts.map(piece)), el("ul.legend", {}, legend)];
}

// Figures are [value, how to write it, label]. One that was not measured is left out.
function figures(list, title) {
  const figure = ([value, format, label]) =>
    value != null && el("span.figure", { "data-key": label }, el("b", {}, format(value)), " ", label);
  return el("div.figures", {}, title && el("h4", {}, title), list.map(figure));
}

function gpuSection() {
  const { root, note, body } = section("gpu", "What the GPU did");

  function partsOf(gpu, whole) {
    const exposed = gpu.exposed_communication_s;
    const idle = Object.entries(gpu.idle_causes ?? {}).map(([cause, seconds]) => {
      const [name, note] = IDLE_CAUSES[cause];
      return { name, note, seconds, colour: `idle-${cause}` };
    });
    return [
      { name: "computing", colour: "kernel", seconds: gpu.busy_s - exposed },
      { name: "only communicating", colour: "collective", seconds: exposed },
      { name: "copying", colour: "copy", seconds: gpu.copy_s },
      ...(idle.length ? idle : [{ name: "idle", colour: "idle-other", seconds: gpu.idle_s }]),
    ]
      .filter((part) => part.seconds > 0)
      .map((part) => ({ ...part, share: part.seconds / whole }));
  }

  function show({ page, stream }) {
    const shown = stream?.gpu ? stream : page.streams.find((other) => other.gpu);
    root.hidden = !shown;
    if (root.hidden) return;
    const { gpu } = shown;
    const whole = gpu.busy_s + gpu.copy_s + gpu.idle_s;
    update(note, `In ${shown.traced_scope}${page.streams.length > 1 ? ` of ${shown.name}` : ""}`);
    const totals = figures([
      [gpu.busy_s / whole, percent, "busy"],
      [gpu.idle_s / whole, percent, "idle"],
      [gpu.copy_s, duration, "of copies"],
      [gpu.communication_s, duration, "of communication"],
      [gpu.kernels, integer, "kernels"],
      [gpu.carried_over_s || null, duration, "launched before the trace"],
    ]);
    update(body, totals, shareBars(partsOf(gpu, whole)));
  }
  return { root, show };
}

function phasesSection(go) {
  const { root, note, body } = section("phases", "Time by phase");

  function block(stream, view) {
    const { step, throughput: rates = {}, data_wait: wait, on_device: isOnDevice } = stream;
    const part = ([name, row]) => {
      const isChosen = stream === view.stream && name === view.phase;
      return {
        name,
        isChosen,
        colour: name,
        seconds: row.total_s,
        share: row.share,
        rows: [
          ["median a step", duration(row.p50_s)],
          ...(isOnDevice ? [["on the host", duration(row.host_s)]] : []),
        ],
        onclick: () => (isChosen ? address.go({ phase: "" }) : go.phase(stream.name, name)),
      };
    };
    const totals = [
      [stream.steps, integer, stream.steps === 1 ? "step" : "steps"],
      [stream.wall_s, duration, "in all"],
      [step.p50_s, duration, "median step"],
      [step.p99_s, duration, "p99"],
      [rates?.samples_per_s, amount, "samples/s"],
      [rates?.tokens_per_s, amount, "tokens/s"],
      [rates?.padding_share || null, percent, "padding"],
      [rates?.flops_per_step, flops, "a step"],
      [rates?.flops_per_s, flops, "a second"],
      [rates?.mfu, percent, "MFU"],
    ];
    const remarks = [
      stream.step_definition && `${stream.step_definition} `,
      isOnDevice && "These are the GPU's times. ",
      wait &&
        `Of the wait for data, the GPU spent ${duration(wait.lost_s)} in data, and up to ${duration(wait.covered_s)} was covered by queued work.`,
    ];
    return el(
      "div.stream",
      { "data-key": stream.name },
      figures(totals, stream.name),
      shareBars(Object.entries(stream.phases).map(part)),
      remarks.some(Boolean) && el("p.note", {}, remarks),
    );
  }

  function show(view) {
    const timed = view.page.streams.filter((stream) => stream.phases);
    root.hidden = !timed.length;
    update(
      body,
      timed.map((stream) => block(stream, view)),
    );
  }
  note.textContent = "Choose a phase to see only its rows and frames below";
  return { root, show };
}

function lifetimeSection() {
  const { root, note, body } = section("lifetime", "The job's life");

  function show({ page: { lifetime } }) {
    root.hidden = !lifetime?.wall_s;
    if (root.hidden) return;
    const parts = Object.entries(LIFETIME_PARTS).map(([key, [name, colour]]) => {
      const seconds = lifetime.parts[key];
      return { name, colour, seconds, share: seconds / lifetime.wall_s };
    });
    const totals = figures([
      [lifetime.wall_s, duration, "in all"],
      [lifetime.goodput, percent, "goodput"],
    ]);
    update(body, totals, shareBars(parts.filter((part) => part.seconds > 0)));
  }
  note.textContent = "From the first process's start to the last one's end";
  return { root, show };
}
