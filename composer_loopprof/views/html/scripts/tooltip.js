// The one tooltip. A description is {title, note, code, rows}, and its rows are [label, value].

const tooltip = {
  root: el("div.tooltip", { role: "tooltip", "aria-live": "polite", hidden: "" }),
  anchor: null,
  // At the pointer.
  show(event, description) {
    this.describe(description);
    this.anchor = null;
    this.moveTo(event.clientX, event.clientY);
  },
  // At what the keyboard has reached.
  showAt(element, description) {
    this.describe(description);
    this.anchor = element;
    this.followScroll();
  },
  hide() {
    [this.root.hidden, this.anchor] = [true, null];
  },
  followScroll() {
    const box = this.anchor?.getBoundingClientRect();
    if (box) this.moveTo(box.left + Math.min(box.width, 40), box.top + Math.min(box.height, 24));
    else this.hide();
  },
  describe({ title, note, code, rows = [] }) {
    const lines = rows.map(([label, value]) => el("div.line", {}, el("span", {}, label), el("b", {}, value)));
    const parts = [
      el("strong", {}, title),
      note && el("p.note", {}, note),
      code && el("code", {}, code),
      lines,
    ];
    fill(this.root, ...parts).hidden = false;
  },
  moveTo(x, y) {
    const { offsetWidth: width, offsetHeight: height } = this.root;
    const left = x + width + 28 > innerWidth ? x - width - 14 : x + 14;
    const top = Math.min(y + 14, innerHeight - height - 8);
    this.root.style.translate = `${Math.max(4, left)}px ${Math.max(4, top)}px`;
  },
};

// What was last clicked in a chart, as text that stays and can be copied. A finger has no other way to read it.
function readout() {
  const root = el("p.readout", { hidden: "" });
  const show = (description) => {
    root.hidden = !description;
    if (!description) return;
    const { title, note, code, rows } = description;
    const facts = rows.map(([label, value]) => el("span.note", {}, label, " ", value));
    fill(root, el("b", {}, title), note && el("span.note", {}, note), facts, code && el("code", {}, code));
  };
  return { root, show };
}
