// Light or dark: as TensorBoard is, or else as the system is, until the reader chooses.

const KIND_COLOURS = new Map(
  Object.entries({ gc: "collection", collective: "collective", copy: "copy", gpu_annotation: "line-1" }),
);

const TINTS = {
  phase: 0,
  "user code": 0.1,
  callback: 0.2,
  marker: 0.2,
  "callback or marker": 0.2,
  module: 0.2,
  line: 0.3,
  library: 0.6,
};

const theme = {
  listeners: [],
  set(isDark) {
    document.documentElement.dataset.theme = isDark ? "dark" : "light";
    this.listeners.forEach((listener) => listener());
  },
  toggle() {
    const isDark = document.documentElement.dataset.theme !== "dark";
    address.go({ theme: isDark ? "dark" : "light" }, "replaceState");
    this.set(isDark);
  },
  follow(tensorBoard) {
    const system = matchMedia("(prefers-color-scheme: dark)");
    const isChosenDark = () => ({ dark: true, light: false })[address.chosen.theme] ?? system.matches;
    const adopt = () => this.set(tensorBoard ? tensorBoard.classList.contains("dark-mode") : isChosenDark());
    system.addEventListener("change", adopt);
    if (tensorBoard) new MutationObserver(adopt).observe(tensorBoard, { attributeFilter: ["class"] });
    adopt();
  },
};

// A canvas cannot read CSS variables by itself.
function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

// The loop's own spans have their phase's colour, and what runs inside them a tint of it.
function spanColour(kind, phase) {
  if (KIND_COLOURS.has(kind)) return colour(KIND_COLOURS.get(kind));
  if (kind === "kernel") return colour(phase) || colour("kernel");
  const base = colour(phase) || colour(["stream", "step", "pass"].includes(kind) ? "frame" : "work");
  const tint = TINTS[kind] ?? 0.42;
  return d3.interpolateRgb(base, "white")(phase ? tint : 0);
}
