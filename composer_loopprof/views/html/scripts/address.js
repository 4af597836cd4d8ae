// What the reader has chosen, kept in the address so that reload, Back and a shared link work.
// In TensorBoard it is that of the outer page: #loopprof&folder=...&started=...&rank=...&stream=...

const ADDRESS_KEYS = ["folder", "started", "rank", "stream", "phase", "theme"];

const address = {
  chosen: {},
  listeners: [],
  // A notebook's frame has no address, and passes no `host`.
  follow(host) {
    this.host = host;
    const read = () => {
      const pairs = [...new URLSearchParams(host?.location.hash.slice(1))];
      this.adopt(Object.fromEntries(pairs.filter(([key]) => ADDRESS_KEYS.includes(key))));
    };
    host?.addEventListener("popstate", read);
    read();
  },
  // An empty value stands for the default. Pass "replaceState" for a change that Back should skip.
  go(changes, method = "pushState") {
    const pairs = Object.entries({ ...this.chosen, ...changes }).filter(([, value]) => value);
    if (this.host) {
      const { location, history } = this.host;
      const isTheirs = (part) => part && !ADDRESS_KEYS.includes(part.split("=")[0]);
      const ours = pairs.map(([key, value]) => `${key}=${encodeURIComponent(value)}`);
      const hash = [...location.hash.slice(1).split("&").filter(isTheirs), ...ours].join("&");
      if (hash !== location.hash.slice(1)) history[method](history.state, "", `#${hash}`);
    }
    this.adopt(Object.fromEntries(pairs));
  },
  adopt(chosen) {
    this.chosen = chosen;
    this.listeners.forEach((listener) => listener());
  },
};
