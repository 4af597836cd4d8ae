// Wholes and their parts, as bars: the GPU's kernels, each stream's phases, and the job's life.

// Each class of kernel with its colour.
const KERNEL_CLASSES = {
  matmul: "kernel",
  convolution: "compile",
  attention: "collection",
  normalization: "start-up",
  elementwise: "work",
  reduction: "idle-host_sync",
  copy: "copy",
  optimizer: "optimizer",
  communication: "collective",
  other: "other",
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

// A part is {name, colour, value, share}, and may have a `key`, a `note`, more `rows` for its tooltip, and an
// `onclick`.
function shareBars(parts, written = duration) {
  const piece = ({ name, colour, value, share, note, rows = [], onclick }) => {
    const facts = [["total", written(value)], ["share", percent(share)], ...rows];
    const attributes = {
      style: `flex-grow: ${1000 * share}; background: var(--${colour})`,
      "data-colour": colour,
      onmousemove: (event) => tooltip.show(event, { title: name, note, rows: facts }),
      onmouseleave: () => tooltip.hide(),
      onclick,
    };
    return el(onclick ? "div.leads-on" : "div", attributes, el("span", {}, name));
  };
  const entry = ({ key, name, colour, value, share, note, onclick, isChosen }) => {
    const label = [swatch(colour), name];
    return el(
      "li",
      { "data-key": key ?? name, title: note },
      onclick ? link(label, onclick, { "aria-pressed": isChosen }) : el("span.phase", {}, label),
      el("b", {}, percent(share)),
      el("span.note", {}, written(value)),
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

function kernelClassesSection() {
  const { root, note, body } = section("classes", "Kernel time by class");

  function show({ stream }) {
    const gpu = stream?.gpu;
    root.hidden = !gpu?.kernel_classes;
    if (root.hidden) return;
    const parts = Object.entries(KERNEL_CLASSES).map(([name, colour]) => {
      const value = gpu.kernel_classes[name];
      return { name, colour, value, share: value / gpu.kernel_s };
    });
    update(note, `Added up over ${stream.traced_scope}`);
    update(body, shareBars(parts.filter((part) => part.value > 0)));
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
        value: row.total_s,
        share: row.share,
        rows: [
          ["median a step", duration(row.p50_s)],
          ...(isOnDevice ? [["on the host", duration(row.host_s)]] : []),
          ...(name === "data" && wait ? [["covered by queued work, at most", duration(wait.covered_s)]] : []),
        ],
        onclick: () => (isChosen ? address.go({ phase: "" }) : go.phase(stream.name, name)),
      };
    };
    const totals = [
      [stream.steps, integer, stream.steps === 1 ? "step" : "steps"],
      [stream.wall_s, duration, "in all"],
      [stream.step_s, duration, "step time"],
      [step.p50_s, duration, "median step"],
      [step.p99_s, duration, "p99"],
      [rates?.samples_per_s, amount, "samples/s"],
      [rates?.tokens_per_s, amount, "tokens/s"],
      [rates?.generated_tokens_per_s, amount, "generated tokens/s"],
      [rates?.padding_share || null, percent, "padding"],
      [rates?.flops_per_step, flops, "a step"],
      [rates?.flops_per_s, flops, "a second"],
      [rates?.mfu, percent, "MFU"],
    ];
    const remarks = [
      stream.step_definition && `${stream.step_definition} `,
      isOnDevice && "These are the GPU's times. ",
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
  note.textContent = "The whole run, with its start-up and traced steps · choose a phase to filter what is below";
  return { root, show };
}

function lifetimeSection() {
  const { root, note, body } = section("lifetime", "The job's life");

  function show({ page: { lifetime } }) {
    root.hidden = !lifetime?.wall_s;
    if (root.hidden) return;
    const parts = Object.entries(LIFETIME_PARTS).map(([key, [name, colour]]) => {
      const value = lifetime.parts[key];
      return { name, colour, value, share: value / lifetime.wall_s };
    });
    const totals = figures([
      [lifetime.wall_s, duration, "in all"],
      [lifetime.goodput, percent, "goodput"],
    ]);
    update(body, totals, shareBars(parts.filter((part) => part.value > 0)));
  }
  note.textContent = "From the first process's start to the last one's end";
  return { root, show };
}
