// Flame graphs. A stream has several, each with its own scope, and the open cycle adds two.

const FRAME_HEIGHT = 24;

function flameSection() {
  const { root, note, tools, body } = section("flame", "Flame graph");
  const stateOf = remembered(() => ({ chosen: null, cycle: null, modules: null }));
  const scopes = segments("Scope", (title) => {
    stateOf(view.key).chosen = title;
    show(view);
  });
  const [message, selection] = [el("p.empty"), readout()];
  const graph = flameGraph(selection.show, () => (stateOf(view.key).chosen = shownTitle));
  let [view, shownTitle] = [null, null];
  fill(tools, scopes.root);
  fill(body, message, graph.root, selection.root);

  function show(news) {
    view = news;
    const { phase, stream } = view;
    const { chosen, cycle, modules } = stateOf(view.key);
    const others = (stream?.flames ?? []).filter(({ title }) => title !== cycle?.title);
    const flames = (stream?.gpu ? [modules, ...others, cycle] : [...others, modules, cycle]).filter(Boolean);
    root.hidden = !flames.length;
    if (root.hidden) return;
    const isWanted = ({ data }) => data.kind === "phase" && data.phase === phase;
    const treeOf = ({ tree }) => (phase ? d3.hierarchy(tree).find(isWanted)?.data : tree);
    const shown = flames.find(({ title }) => title === chosen) ?? flames.find(treeOf) ?? flames[0];
    const tree = treeOf(shown);
    shownTitle = shown.title;
    scopes.show(
      flames.map(({ title }) => [title, title]),
      shown.title,
    );
    update(note, shown.scope, phase && [" · only ", phaseLabel(phase)], tree && " · click a frame to zoom");
    update(message, `This graph has nothing in ${phase}.`);
    [message.hidden, graph.root.hidden] = [Boolean(tree), !tree];
    if (tree) graph.show(tree, JSON.stringify([view.key, shown.title, phase]));
  }

  function showCycle(key, title, { flame: tree, modules }) {
    const state = stateOf(key);
    if (state.cycle && state.chosen === state.cycle.title) state.chosen = title;
    const isAll = !view.page.run && view.page.cycles.length === 1;
    const scope = isAll ? `added up over ${view.stream.traced_scope}` : `in this cycle only (${title})`;
    state.cycle = { title: isAll ? "Operators" : title, tree, scope: `Operators on the host, ${scope}` };
    const levels = view.stream.gpu ? "GPU time by module, operator and kernel" : "Time by module and operator";
    state.modules = modules && { title: "Modules", tree: modules, scope: `${levels}, ${scope}. * stands for like layers` };
    show(view);
  }

  function showGraph(title) {
    stateOf(view.key).chosen = title;
    show(view);
    reveal(root);
  }
  return { root, show, showCycle, showGraph };
}

// Gives each frame a width in `value`, and its path. Work on several threads can add up to more than the
// frame above it took; it is then drawn narrower, and keeps its own time in `seconds`.
function fittedFrames(frame, scale = 1, above = "") {
  // The name of the steps' frame counts them, so it changes while a job runs.
  const path = `${above}\n${frame.kind} ${frame.kind === "step" ? "" : frame.name}`;
  const inner = scale * Math.min(1, frame.value / d3.sum(frame.children, (child) => child.value) || 1);
  const children = frame.children.map((child) => fittedFrames(child, inner, path));
  return {
    ...frame,
    path,
    children,
    seconds: frame.value,
    value: frame.value * scale,
    isNarrowed: scale < 0.99,
  };
}

function flameGraph(onSelect, onUse) {
  const root = el("div.flame", { role: "group", "aria-label": "Frames. Arrow keys move, and Enter zooms." });
  const stateOf = remembered(() => ({ zoomed: null, current: null }));
  let [tree, state, chart, drawn] = [null, null, null, ""];

  const frames = () => [...root.querySelectorAll("g.frame")];
  const frameAt = (path) => frames().find((frame) => frame.__data__.data.path === path);

  function describe({ data }) {
    const overlap = data.isNarrowed && "drawn narrower, as work on several threads overlaps";
    const rows = [
      ["time", duration(data.seconds)],
      ["share", percent(data.seconds / tree.value)],
    ];
    return { title: data.name, note: joined(data.kind, overlap), code: data.source, rows };
  }

  // Tab reaches one frame, and the arrow keys the others.
  function letKeyboardIn() {
    const current = frameAt(state.current) ?? frames()[0];
    for (const frame of frames()) {
      const { name, seconds } = frame.__data__.data;
      frame.setAttribute("tabindex", frame === current ? 0 : -1);
      frame.setAttribute("role", "button");
      frame.setAttribute("aria-label", `${name}, ${duration(seconds)}`);
    }
    return current;
  }

  function zoomed(node) {
    state.zoomed = node.data.path;
    onSelect(node.depth > 0 && describe(node));
    letKeyboardIn();
  }

  function onKey(event) {
    const node = event.target.__data__;
    const isDrawn = (other) => frameAt(other.data.path);
    const level = d3.sort(
      frames()
        .map((frame) => frame.__data__)
        .filter(({ depth }) => depth === node.depth),
      (other) => other.x0,
    );
    const beside = (step) => level[level.indexOf(node) + step];
    const ways = {
      ArrowLeft: beside(-1),
      ArrowRight: beside(1),
      ArrowUp: node.parent,
      ArrowDown: node.children?.find(isDrawn),
    };
    if (event.key === "Enter" || event.key === " ") chart.zoomTo(node);
    else if (!(event.key in ways)) return;
    event.preventDefault();
    onUse();
    state.current = (ways[event.key] ?? node).data.path;
    letKeyboardIn().focus();
  }

  function render() {
    const signature = JSON.stringify([tree, root.clientWidth, colour("frame")]);
    if (!tree || !root.clientWidth || signature === drawn) return;
    const [hadFocus, scrolled, data] = [
      root.contains(document.activeElement),
      root.scrollTop,
      fittedFrames(tree),
    ];
    const tip = Object.assign(() => {}, {
      hide: () => tooltip.hide(),
      show: (event, node) => tooltip.show(event, describe(node)),
    });
    chart = flamegraph
      .default()
      .width(root.clientWidth)
      .height((d3.hierarchy(data).height + 1) * FRAME_HEIGHT)
      .cellHeight(FRAME_HEIGHT)
      .inverted(true)
      .minFrameSize(0.5)
      .transitionDuration(0)
      .sort((a, b) => b.data.value - a.data.value)
      .getName(({ data }) => `${data.name}  ${duration(data.seconds)}`)
      .setColorMapper(({ data }) => spanColour(data.kind, data.phase))
      .onClick(zoomed)
      .tooltip(tip);
    d3.select(fill(root)).datum(data).call(chart);
    const top = frames()[0]?.__data__.ancestors().at(-1);
    const target = top?.find((node) => node.data.path === state.zoomed);
    if (target?.depth) chart.zoomTo(target);
    else onSelect(null);
    const current = letKeyboardIn();
    if (hadFocus) current.focus({ preventScroll: true });
    [drawn, root.scrollTop] = [signature, scrolled];
  }

  root.addEventListener("keydown", onKey);
  root.addEventListener("click", onUse);
  root.addEventListener("focusin", ({ target }) => {
    if (!target.__data__?.data) return;
    state.current = target.__data__.data.path;
    if (target.matches(":focus-visible")) tooltip.showAt(target, describe(target.__data__));
  });
  root.addEventListener("focusout", () => tooltip.hide());
  new ResizeObserver(() => requestAnimationFrame(render)).observe(root);
  theme.listeners.push(render);

  function show(shown, key) {
    if (state !== stateOf(key)) drawn = "";
    [tree, state] = [shown, stateOf(key)];
    render();
  }
  return { root, show };
}
