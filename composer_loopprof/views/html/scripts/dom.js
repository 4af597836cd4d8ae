// Building elements. Strings only ever become text nodes, so a user's name cannot become markup.

function el(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = document.createElement(name);
  node.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else if (value !== undefined) node.setAttribute(key, value);
  }
  return fill(node, ...children);
}

function fill(node, ...children) {
  node.replaceChildren(...children.flat(3).filter(Boolean));
  return node;
}

// `tools`, `note` and `body` are for the caller to fill.
function card(id, title) {
  const [note, tools, body] = [el("p.note"), el("div.tools"), el("div.body")];
  const head = el("header", {}, el("div", {}, el("h2", {}, title), note), tools);
  return { root: el("section.card", { id }, head, body), note, tools, body };
}

function button(label, onclick, attributes = {}) {
  return el("button", { type: "button", onclick, ...attributes }, label);
}

// Options are [value, label]. Unchanged ones stay, so that a live update does not close or blur them.
function refill(node, options, make) {
  const signature = JSON.stringify(options);
  if (node.signature !== signature) fill(node, options.map(make));
  node.signature = signature;
}

function segments(name, onChoose) {
  const root = el("div.segments", { role: "group", "aria-label": name });
  const show = (options, chosen) => {
    refill(root, options, ([value, label]) => button(label, () => onChoose(value)));
    options.forEach(([value], index) => root.children[index].setAttribute("aria-pressed", value === chosen));
  };
  return { root, show };
}

function picker(name, onChoose) {
  const select = el("select", { "aria-label": name, onchange: () => onChoose(select.value) });
  const root = el("label.picker", { hidden: "" }, name, select);
  const show = (options, chosen, isWorthShowing = options.length > 1) => {
    refill(select, options, ([value, label]) => el("option", { value }, label));
    select.value = chosen;
    root.hidden = !isWorthShowing;
  };
  return { root, show };
}

function swatch(colour) {
  return el("i.swatch", { style: `background: var(--${colour})` });
}

function phaseLabel(phase) {
  return el("span.phase", {}, swatch(phase), phase);
}

const tooltip = {
  root: el("div.tooltip", { role: "tooltip", hidden: "" }),
  // Rows are [label, value].
  show(event, { title, note, rows = [] }) {
    const lines = rows.map(([label, value]) => el("div.line", {}, el("span", {}, label), el("b", {}, value)));
    fill(this.root, el("strong", {}, title), note && el("p.note", {}, note), lines).hidden = false;
    const { offsetWidth: width, offsetHeight: height } = this.root;
    const left = event.clientX + width + 28 > innerWidth ? event.clientX - width - 14 : event.clientX + 14;
    const top = Math.min(event.clientY + 14, innerHeight - height - 8);
    this.root.style.translate = `${Math.max(4, left)}px ${Math.max(4, top)}px`;
  },
  hide() {
    this.root.hidden = true;
  },
};
