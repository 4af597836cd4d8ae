// What stopped a job: who waits for whom in a hang, and the memory when it ran out.

const SHORTAGE_PARTS = {
  held: ["held", "forward"],
  unused: ["reserved and unused", "other"],
  outside: ["outside the allocator", "checkpoint"],
  others: ["other processes", "profiler"],
  asked: ["asked for", "collection"],
};

function waitsSection() {
  const { root, note, body } = section("waits", "Who waits for whom");
  const table = sortableTable();
  note.textContent = "The ranks in red hold up the others";
  fill(body, table.root);

  function show({ page }) {
    root.hidden = !page.waits.length;
    if (root.hidden) return;
    const { name, text, count } = COLUMNS;
    const cell = (state, row) => (row.is_cause ? el("b.alarm", {}, state) : state);
    const rows = page.waits.map((row, key) => ({ ...row, key }));
    const columns = [
      name("Ranks"),
      { ...text("State", "state"), cell },
      text("Operation", "operation"),
      { ...count("Number", "number"), cell: String },
      text("Group", "group"),
      text("Size", "size"),
      text("Called at", "line"),
    ];
    table.show({ title: "Waits", rows, columns: filledColumns(rows, columns) }, page.identity);
  }
  return { root, show };
}

function shortageSection() {
  const { root, note, body } = section("shortage", "When memory ran out");
  const [bar, table] = [el("div"), sortableTable()];
  fill(body, bar, table.root);

  function show({ page: { shortage, identity } }) {
    root.hidden = !shortage;
    if (root.hidden) return;
    const { rank, step, phase, holders } = shortage;
    const whole = d3.sum(Object.values(shortage.parts));
    const parts = Object.entries(SHORTAGE_PARTS).map(([key, [name, colour]]) => {
      const value = shortage.parts[key];
      return { key, name, colour, value, share: value / whole };
    });
    note.textContent = joined(
      shortage.on_gpu ? "On the GPU" : "On the host",
      rank != null && `rank ${rank}`,
      step != null && `step ${integer(step)}`,
      phase && `in ${phase}`,
    );
    const totals = figures([
      [whole || null, bytes, "in all"],
      [shortage.limit, bytes, "is the limit"],
      [shortage.growth_per_step, bytes, "more in each step"],
      [shortage.growth, bytes, "of growth"],
    ]);
    const known = parts.filter((part) => part.value > 0);
    update(bar, totals, known.length > 0 && shareBars(known, bytes));
    const { name, text } = COLUMNS;
    const size = { title: "Size", value: (row) => row.bytes, cell: bytes, isDefault: true };
    const rows = holders.map((row, key) => ({ ...row, key }));
    const columns = filledColumns(rows, [name("Line"), size, text("Role", "role"), text("Variable", "variable")]);
    if (rows.length) table.show({ title: "Held when memory ran out", rows, columns }, identity);
    else fill(table.root);
  }
  return { root, show };
}
