// Whether the job is alive, where its ranks are, and the stacks of those that hang.

function stateBanner() {
  const root = el("div.state", { id: "state", tabindex: -1, hidden: "" });

  function group({ sentence, stack }) {
    const frames =
      stack.length > 0 && el("pre", { "aria-label": "Stack, innermost call last" }, stack.join("\n"));
    return [el("p", {}, sentence), frames];
  }

  function show(state) {
    root.hidden = !state;
    if (!state) return;
    root.dataset.state = state.name;
    update(
      root,
      el("b", { role: "status" }, capitalized(state.name)),
      el("div", {}, state.groups.map(group), state.note && el("p.note", {}, state.note)),
    );
  }
  return { root, show };
}
