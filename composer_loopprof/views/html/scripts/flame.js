// The flame graph of the loop: of the whole run, or of the traced cycle that was opened last.

const FRAME_HEIGHT = 24;

function flameCard() {
  const { root, note, tools, body } = card("flame", "Flame graph");
  const scopes = segments("Scope", (scope) => {
    wantsCycle = scope === "cycle";
    render();
  });
  const graph = el("div.flame");
  let [run, cycle, wantsCycle, isZoomed, drawnWidth] = [null, null, true, false, 0];
  fill(tools, scopes.root);
  fill(body, graph);

  const isOfCycle = () => cycle && (wantsCycle || !run);

  function render() {
    root.hidden = !run && !cycle;
    if (root.hidden) return;
    const tree = structuredClone(isOfCycle() ? cycle.flame : run); // the library writes into it
    const options = [run && ["run", "Whole run"], cycle && ["cycle", cycle.title]].filter(Boolean);
    scopes.show(options, isOfCycle() ? "cycle" : "run");
    scopes.root.hidden = options.length < 2;
    note.textContent = joined(
      isOfCycle() ? "Traced steps, added up" : "All steps; markers and operators need a traced cycle",
      "click a frame to zoom, and one above it to go back",
    );
    const tip = Object.assign(() => {}, {
      hide: () => tooltip.hide(),
      show: (event, { data }) =>
        tooltip.show(event, {
          title: data.name,
          note: data.kind,
          rows: [
            ["time", duration(data.value)],
            ["share", percent(data.value / tree.value)],
          ],
        }),
    });
    [isZoomed, drawnWidth] = [false, graph.clientWidth];
    const chart = flamegraph
      .default()
      .width(drawnWidth)
      .height((d3.hierarchy(tree).height + 1) * FRAME_HEIGHT)
      .cellHeight(FRAME_HEIGHT)
      .inverted(true)
      .minFrameSize(0.5)
      .transitionDuration(0)
      .sort((a, b) => b.data.value - a.data.value)
      .getName(({ data }) => `${data.name}  ${duration(data.value)}`)
      .setColorMapper(({ data }) => spanColour(data.kind, data.phase))
      .onClick((frame) => (isZoomed = frame.depth > 0))
      .tooltip(tip);
    d3.select(fill(graph)).datum(tree).call(chart);
  }

  new ResizeObserver(
    () => graph.clientWidth && graph.clientWidth !== drawnWidth && requestAnimationFrame(render),
  ).observe(graph);
  theme.listeners.push(render);

  function show(_, stream, isSameStream) {
    run = stream?.flame;
    if (!isSameStream) cycle = null;
    if (!isSameStream || !(isZoomed || isOfCycle())) render();
  }

  function showCycle(title, flame) {
    cycle = { title, flame };
    render();
  }
  return { root, show, showCycle };
}
