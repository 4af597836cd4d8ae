// Building elements. Strings only ever become text nodes, so a user's name cannot become markup.

const HANDLERS = ["onclick", "onchange", "onmousemove", "onmouseleave", "onfocus", "onblur"];

function el(tag, attributes = {}, ...children) {
  return element((name) => document.createElement(name), tag, attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return element((name) => document.createElementNS("http://www.w3.org/2000/svg", name), tag, attributes, children);
}

function element(create, tag, attributes, children) {
  const [name, ...classes] = tag.split(".");
  const node = create(name);
  node.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(key)) node[key] = value;
    else if (value !== undefined) node.setAttribute(key, value);
  }
  return fill(node, ...children);
}

function fill(node, ...children) {
  node.replaceChildren(...children.flat(3).filter(Boolean));
  return node;
}

// Like `fill`, for newly built children. It changes the nodes that are there in place of replacing them,
// so that focus, scroll and selection outlast a live update. Siblings are told apart by `data-key`.
function update(node, ...children) {
  const focused = document.activeElement;
  copyChildren(node, el("div", {}, ...children));
  if (focused !== document.activeElement) focused?.focus({ preventScroll: true });
}

function copyChildren(node, model) {
  const identity = (child) => `${child.nodeName} ${child.dataset?.key}`;
  const present = d3.group(node.childNodes, identity);
  const children = [...model.childNodes].map((child) =>
    copyInto(present.get(identity(child))?.shift(), child),
  );
  [...present.values()].flat().forEach((unwanted) => unwanted.remove());
  let next = node.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else node.insertBefore(child, next);
  }
}

function copyInto(node, model) {
  if (!node) return model;
  if (node instanceof Text)
    return node.data === model.data ? node : Object.assign(node, { data: model.data });
  for (const name of node.getAttributeNames()) if (!model.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of model.attributes) node.setAttribute(name, value);
  for (const handler of HANDLERS) node[handler] = model[handler];
  copyChildren(node, model);
  return node;
}

// `tools`, `note` and `body` are for the caller to fill.
function section(id, title) {
  const [note, tools, body] = [el("p.note"), el("div.tools"), el("div.body")];
  const head = el("header", {}, el("div", {}, el("h3", {}, title), note), tools);
  return { root: el("section", { id, tabindex: -1, hidden: "" }, head, body), note, tools, body };
}

// Takes the reader to an element, and the keyboard with them.
function reveal(node, block = "start") {
  node.scrollIntoView({ block });
  node.focus({ preventScroll: true });
}

// Marks the figure or chart that a finding has led to.
function single(node) {
  document.querySelector(".singled")?.classList.remove("singled");
  node?.classList.add("singled");
}

function button(label, onclick, attributes = {}) {
  return el("button", { type: "button", onclick, ...attributes }, label);
}

function link(label, onclick, attributes = {}) {
  return button(label, onclick, { class: "link", ...attributes });
}

// The options of `segments` and `picker` are [value, label].
function segments(name, onChoose) {
  const root = el("div.segments", { role: "group", "aria-label": name });
  const show = (options, chosen) => {
    const segment = ([value, label]) =>
      button(label, () => onChoose(value), { "data-key": value, "aria-pressed": value === chosen });
    update(root, options.map(segment));
    root.hidden = options.length < 2;
  };
  return { root, show };
}

function picker(name, onChoose) {
  const select = el("select", { "aria-label": name, onchange: () => onChoose(select.value) });
  const root = el("label.picker", { hidden: "" }, name, select);
  const show = (options, chosen, isWorthShowing = options.length > 1) => {
    const signature = JSON.stringify([options, chosen]);
    root.hidden = !isWorthShowing;
    if (signature === select.signature) return; // any change would disturb its open list
    update(
      select,
      options.map(([value, label]) => el("option", { value, "data-key": value }, label)),
    );
    Object.assign(select, { value: chosen, signature });
  };
  return { root, show };
}

function swatch(colour) {
  return el("i.swatch", { style: `background: var(--${colour})` });
}

function phaseLabel(phase) {
  return el("span.phase", {}, swatch(phase), phase);
}

// Gives a function that makes a value once for each key, such as what the reader has done in a view.
function remembered(make) {
  const states = new Map();
  return (key) => states.get(key) ?? states.set(key, make(key)).get(key);
}
