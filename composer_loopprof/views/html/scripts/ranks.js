// The heat map of ranks by steps: who kept the others waiting, and when.

function ranksSection() {
  const { root, note, tools, body } = section("ranks", "Ranks");
  const zoom = zoomable(4);
  const legend = el("div.heat-legend");
  let map = null;

  const rowName = ({ ranks: [first, last] }) => (first === last ? `${first}` : `${first}–${last}`);
  const rowAt = (y) => map.rows[Math.floor(map.rows.length - y)];

  function content() {
    const rows = map.rows.length;
    return { height: Math.max(3 * rows, Math.min(26 * rows, 256)) + 34, top: rows, label: note.textContent };
  }

  function draw(ctx, { x, y, width }) {
    const shades = d3.quantize(d3.interpolateRgbBasis(["heat-0", "heat-1", "heat-2"].map(colour)), 32);
    // Cells that share a pixel show the latest of them.
    const cells = Math.ceil((zoom.max - zoom.min) / map.size / width);
    const first = Math.floor(zoom.min / map.size);
    map.rows.forEach((row, index) => {
      const [top, bottom] = [index, index + 1].map((edge) => Math.round(y(map.rows.length - edge)));
      for (let cell = first; cell * map.size < zoom.max; cell += cells) {
        const late = Math.max(...row.late.slice(cell, cell + cells));
        if (late < 0) continue;
        const [left, right] = [cell, cell + cells].map((edge) => Math.round(x(edge * map.size)));
        ctx.fillStyle = shades[Math.min(31, Math.round((31 * late) / 1e6 / map.full_colour_s))];
        ctx.fillRect(left, top, Math.max(1, right - left), bottom - top - (bottom - top > 8 ? 1 : 0));
      }
    });
  }

  function describe(x, y) {
    const [row, cell] = [rowAt(y), Math.floor(x / map.size)];
    if (!(row?.late[cell] >= 0)) return null;
    const isBlock = map.size > 1 || row.ranks[0] !== row.ranks[1];
    return {
      title: `Rank ${row.rank[cell]}, step ${integer(row.step[cell])}`,
      note: isBlock && `the latest of rank ${rowName(row)} in ${counted(map.size, "step")}`,
      rows: [["late by", duration(row.late[cell] / 1e6)]],
    };
  }

  function walk(box, right, down) {
    const within = (value, count) => Math.max(0, Math.min(count - 1, value));
    const cell = within((box?.cell ?? Math.floor(zoom.min / map.size)) + right, map.step.length);
    const low = within((box?.low ?? map.rows.length - 1) - down, map.rows.length);
    const [from, to] = [cell * map.size, Math.min(map.count, (cell + 1) * map.size)];
    zoom.reveal(from, to);
    return { cell, from, to, low, high: low + 1 };
  }

  const rankAxis = axis({
    size: AXIS_WIDTH,
    grid: { show: false },
    splits: () => (map ? d3.range(map.rows.length - 0.5, 0, -Math.ceil(map.rows.length / 16)).reverse() : []),
    values: (_, places) => places.map((y) => `rank ${rowAt(y)?.ranks[0]}`),
  });
  const isConsecutive = () => map?.step.every((step, cell) => step === map.step[0] + cell * map.size);
  const steps = stepAxis(
    () => (isConsecutive() ? map.step[0] : null),
    (x) => map?.step[Math.floor(x / map.size)] ?? 0,
  );
  const chart = plot({ zoom, axes: [steps, rankAxis], content, draw, describe, walk });
  fill(tools, zoom.controls);
  fill(body, legend, chart.root, el("p.note.axis-name", {}, "step"));

  function show({ stream, key }) {
    root.hidden = !stream?.heat_map;
    if (root.hidden) return;
    map = stream.heat_map;
    const [first, last] = map.rows[0].ranks;
    note.textContent = joined(
      "How much later than its peers each rank was",
      (map.size > 1 || first !== last) && "a cell is the latest of a block of ranks and steps",
    );
    const latest = map.latest.map(({ rank, mean_s }) =>
      el("li", {}, `rank ${rank}`, el("b", {}, duration(mean_s))),
    );
    fill(
      legend,
      el("ul.legend", {}, el("li.note", {}, "Latest on average"), latest),
      el("span.note.scale", {}, "on time", el("i"), `${duration(map.full_colour_s)} late or more`),
    );
    zoom.resize(map.count, key);
  }
  return { root, show };
}
