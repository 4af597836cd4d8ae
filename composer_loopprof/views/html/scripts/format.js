// Numbers, with their units.

const UNITS = [
  [999.5e-9, 1e9, "ns"],
  [999.5e-6, 1e6, "µs"],
  [0.9995, 1e3, "ms"],
  [599.5, 1, "s"],
  [35970, 1 / 60, "min"],
  [Infinity, 1 / 3600, "h"],
];

function rounded(value, digits = 3) {
  return Number(value.toPrecision(digits)).toLocaleString("en-US", { maximumFractionDigits: 9 });
}

function duration(seconds, digits = 3) {
  if (seconds == null) return "–";
  if (seconds === 0) return "0 s";
  const [, scale, unit] = UNITS.find(([limit]) => Math.abs(seconds) < limit);
  return `${rounded(seconds * scale, digits)} ${unit}`;
}

function percent(share) {
  if (!Number.isFinite(share)) return "–";
  return share > 0 && share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
}

function integer(number) {
  return number.toLocaleString("en-US");
}

function counted(number, noun) {
  return `${integer(number)} ${noun}${number === 1 ? "" : "s"}`;
}

function moment(text) {
  return new Date(text).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
}

function joined(...parts) {
  return parts.filter(Boolean).join(" · ");
}

function cycleTitle(cycle) {
  return cycle.steps
    ? `${/\D/.test(cycle.steps) ? "Steps" : "Step"} ${cycle.steps.replaceAll("-", "–")}`
    : "The trace";
}

function amount(value) {
  return rounded(value, 3);
}

function flops(count) {
  return d3
    .format(".3~s")(count)
    .replace(/[a-zA-Z]?$/, " $&FLOP");
}

function bytes(count) {
  return d3
    .format(".3~s")(count)
    .replace(/[a-zA-Z]?$/, " $&B");
}

function capitalized(text) {
  return text[0].toUpperCase() + text.slice(1);
}

function fileName(path) {
  return path.split(/[\\/]/).pop();
}

function placeInCode({ file, line, function: name }) {
  return `${file}:${line} in ${name}`;
}
