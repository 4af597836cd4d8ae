// The roofline: the costliest operators against the card's limits, as a plot and as a list.

const PRECISIONS = { half: "16 bits", tf32: "TF32", float: "fp32", double: "fp64" };
const ROOFLINE = { height: 330, left: 84, right: 10, top: 16, bottom: 38 };
const LIMIT_COLOURS = { compute: "kernel", memory: "copy" };

function rooflineSection() {
  const { root, note, body } = section("roofline", "Roofline");
  const [summary, drawing, list] = [el("p"), el("div.roofs"), el("ol.operators")];
  let plotted = null;
  fill(body, summary, el("div.panels", {}, drawing, list));

  function pointing(operator) {
    const rows = [
      ["share of kernel time", percent(operator.share)],
      operator.limit && [`of the ${operator.limit} limit`, percent(operator.nearness)],
      operator.flops_per_s && ["rate", `${flops(operator.flops_per_s)}/s`],
      operator.flops_per_byte && ["FLOP a byte", amount(operator.flops_per_byte)],
    ];
    const description = { title: operator.name, note: PRECISIONS[operator.precision], rows: rows.filter(Boolean) };
    return { onmousemove: (event) => tooltip.show(event, description), onmouseleave: () => tooltip.hide() };
  }

  function item(operator, index) {
    const { name, share, limit, nearness } = operator;
    const style = `width: ${100 * (nearness ?? 0)}%; background: var(--${LIMIT_COLOURS[limit] ?? "other"})`;
    return el(
      "li",
      { "data-key": name, ...pointing(operator) },
      el("span.note", {}, String(index + 1)),
      el("span.name", { title: name }, name),
      el("b", {}, percent(share)),
      el("span.track", { style: `--near: ${100 * plotted.near}%` }, el("i", { style })),
      el("span.note.reached", {}, limit ? `${percent(nearness)} of ${limit}` : "not known"),
    );
  }

  function draw() {
    const points = (plotted?.operators ?? []).filter((operator) => operator.flops_per_byte);
    drawing.hidden = !points.length;
    const width = drawing.clientWidth;
    if (!width) return;
    const { height, left, right, top, bottom } = ROOFLINE;
    const { flops_per_s: peaks, bytes_per_s: bandwidth } = plotted.card;
    // The highest roof shows what another precision would allow. Equal roofs are drawn once.
    const used = new Set(["half", ...points.map(({ precision }) => precision)]);
    const roofs = d3.groups(used, (name) => peaks[name]).filter(([peak]) => peak);
    const intensities = [...points.map((one) => one.flops_per_byte), ...roofs.map(([peak]) => peak / bandwidth)];
    const x = d3.scaleLog([d3.min(intensities) / 4, d3.max(intensities) * 4], [left, width - right]);
    const [first, last] = x.domain();
    const lowest = Math.min(first * bandwidth, d3.min(points, (one) => one.flops_per_s) / 2);
    const y = d3.scaleLog([lowest, 2 * peaks.half], [height - bottom, top]);
    const marks = (scale) => {
      const [low, high] = scale.domain();
      const isWide = high > 1e4 * low;
      const all = d3.range(-3, 19).flatMap((power) => (isWide ? [1] : [1, 3]).map((one) => one * 10 ** power));
      return all.filter((mark) => low <= mark && mark <= high);
    };
    const text = (words, at, anchor, more) =>
      svg("text", { x: at[0], y: at[1], "text-anchor": anchor, ...more }, words);
    const grid = (d) => svg("path.grid", { d });
    const roof = ([peak, names]) => [
      svg("path.roof", { d: `M${x(first)} ${y(first * bandwidth)}L${x(peak / bandwidth)} ${y(peak)}H${x(last)}` }),
      text(`${names.map((name) => PRECISIONS[name]).join(", ")}: ${flops(peak)}/s`, [x(last), y(peak) - 6], "end"),
    ];
    const slope = (Math.atan2(y(10) - y(1), x(10) - x(1)) * 180) / Math.PI;
    const [slopeX, slopeY] = [x(first) + 8, y(first * bandwidth) - 8];
    const dot = (operator) => {
      const [cx, cy] = [x(operator.flops_per_byte), y(operator.flops_per_s)];
      const style = `fill: var(--${LIMIT_COLOURS[operator.limit]})`;
      return svg(
        "g.dot",
        { "data-key": operator.name, ...pointing(operator) },
        svg("circle", { cx, cy, r: 7 + 10 * Math.sqrt(operator.share), style }),
        text(String(plotted.operators.indexOf(operator) + 1), [cx, cy + 4], "middle"),
      );
    };
    update(
      drawing,
      svg(
        "svg",
        { width, height, role: "img", "aria-label": "FLOP/s against FLOP a byte, under the card's limits" },
        marks(x).map((at) => [
          grid(`M${x(at)} ${top}V${height - bottom}`),
          text(amount(at), [x(at), height - bottom + 15], "middle"),
        ]),
        marks(y).map((at) => [
          grid(`M${left} ${y(at)}H${width - right}`),
          text(`${flops(at)}/s`, [left - 6, y(at) + 4], "end"),
        ]),
        grid(`M${left} ${top}V${height - bottom}H${width - right}`),
        text("FLOP for each byte that is moved", [(left + width) / 2, height - 4], "middle"),
        roofs.map(roof),
        text(`memory: ${bytes(bandwidth)}/s`, [slopeX, slopeY], "start", {
          transform: `rotate(${slope} ${x(first)} ${slopeY + 8})`,
        }),
        points.map(dot),
      ),
    );
  }

  function show({ stream }) {
    plotted = stream?.roofline_plot;
    root.hidden = !plotted;
    if (root.hidden) return;
    note.textContent = joined(stream.roofline.card, "operators without counted FLOPs are only in the list", `past the mark at ${100 * plotted.near}%, one is near its limit`);
    const heads = ["", "Operator", "Time", "Nearness to its limit"].map((title) => el("span.note", {}, title));
    update(summary, plotted.summary);
    update(list, el("li.head", {}, heads), plotted.operators.map(item));
    draw();
  }
  new ResizeObserver(() => requestAnimationFrame(draw)).observe(drawing);
  return { root, show };
}
