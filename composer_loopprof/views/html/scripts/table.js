// One sortable table.
//
// A table is {title, rows, columns}. A column sorts by `value(row)`, and shows `cell(value, row)`. A row has
// a `key`; one that `is_rest` stands for many, and stays last. In a tree, a row has its `parent`'s key.

const FIRST_ROWS = 10;
const LONG_NAME = 40;

// Only the columns that some row has.
function filledColumns(rows, columns) {
  return columns.filter((column) => rows.some((row) => column.value(row)));
}

function sortableTable(onChange = () => {}) {
  const root = el("div");
  const stateOf = remembered(() => ({ order: null, showsAll: false, flipped: new Set(), found: null }));
  let [table, state, shownKey] = [null, null, null];

  function change(action) {
    action();
    onChange();
    render();
  }

  // A long name unfolds, and so does a branch of a tree.
  const flip = (key) => change(() => state.flipped.delete(key) || state.flipped.add(key));
  const isOpen = (row) => Boolean(row.startsOpen) !== state.flipped.has(row.key);

  function sortedBy() {
    const chosen = table.columns.find((column) => column.title === state.order?.by);
    const column = chosen ?? table.columns.find((other) => other.isDefault);
    return { column, isAscending: Boolean(chosen && state.order.isAscending) };
  }

  function sorted(rows) {
    const { column, isAscending } = sortedBy();
    if (!column) return rows;
    const compare = column.isText ? (a, b) => a.localeCompare(b) : (a, b) => a - b;
    const isLast = (row) => row.is_rest || column.value(row) == null;
    const ranked = rows.filter((row) => !isLast(row));
    ranked.sort((a, b) => compare(column.value(a), column.value(b)) * (isAscending ? 1 : -1));
    return [...ranked, ...rows.filter(isLast)];
  }

  function visibleRows() {
    if (!table.isTree) return sorted(table.rows).slice(0, state.showsAll ? undefined : FIRST_ROWS);
    const children = d3.group(table.rows, (row) => row.parent);
    const below = (parent, depth) =>
      sorted(children.get(parent) ?? []).flatMap((row) => [
        { ...row, depth, hasChildren: children.has(row.key) },
        ...(isOpen(row) ? below(row.key, depth + 1) : []),
      ]);
    return below(null, 0);
  }

  function heading(column) {
    const order = sortedBy();
    const isSorted = column === order.column;
    const direction = isSorted ? (order.isAscending ? "ascending" : "descending") : "none";
    const isAscending = isSorted ? !order.isAscending : Boolean(column.isText);
    return el(
      column.isText ? "th.text" : "th",
      { scope: "col", "aria-sort": direction, "data-key": column.title },
      button(column.title, () => change(() => (state.order = { by: column.title, isAscending }))),
    );
  }

  function nameCell(name, row) {
    const unfolds = row.hasChildren ?? name.length > LONG_NAME;
    const content = unfolds ? button(name, () => flip(row.key), { "aria-expanded": isOpen(row) }) : name;
    const style = row.depth ? `--depth: ${row.depth}` : undefined;
    const tag = table.isTree ? "td.text.name.branch" : "td.text.name";
    return el(tag, { style, title: row.name }, content, row.detail?.());
  }

  function cell(column, row) {
    const value = column.value(row);
    if (column.isName) return nameCell(value, row);
    return el(
      column.isText ? "td.text" : "td",
      {},
      value == null || value === "" ? "–" : (column.cell?.(value, row) ?? value),
    );
  }

  function line(row) {
    const marks = row.key === state.found ? { tabindex: -1, "aria-current": true } : {};
    const cells = table.columns.map((column) => cell(column, row));
    return el(row.is_rest ? "tr.rest" : "tr", { "data-key": row.key, ...marks }, cells);
  }

  function render() {
    const { title, rows, columns, total, isTree } = table;
    const parts = [
      el("thead", {}, el("tr", {}, columns.map(heading))),
      el("tbody", {}, visibleRows().map(line)),
      total && el("tfoot", {}, line(total)),
    ];
    const label = state.showsAll ? "Show fewer" : `Show all ${integer(rows.length)}`;
    const more = button(label, () => change(() => (state.showsAll = !state.showsAll)), { class: "more" });
    const scroller = el("div.scroller", { "data-key": shownKey }, el("table", { "aria-label": title }, parts));
    update(root, scroller, !isTree && rows.length > FIRST_ROWS && more);
  }

  function show(shown, key) {
    shownKey = `${key} ${shown.title}`;
    [table, state] = [shown, stateOf(shownKey)];
    render();
  }

  // Marks the largest row of that name, and brings it into view.
  function showRow(name) {
    const row = table.rows.find((other) => other.name === name);
    if (!row) return reveal(root.closest("section"));
    state.found = row.key;
    const parentOf = (child) => table.rows.find((other) => other.key === child.parent);
    for (let above = parentOf(row); above; above = parentOf(above)) if (!isOpen(above)) flip(above.key);
    state.showsAll ||= sorted(table.rows).indexOf(row) >= FIRST_ROWS;
    render();
    reveal(root.querySelector("[aria-current]"), "center");
  }
  return { root, show, showRow };
}
