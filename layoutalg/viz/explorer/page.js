// The host in a page of its own. The pieces follow this script, and the URL holds the view.

const state = JSON.parse(document.getElementById("state").textContent), listeners = {};
const decoded = new Map(), missing = new Set();
const isRead = (name) => document.getElementById(name)?.nextSibling; // the last node may be half read
let timer;

const pageHost = {
  fetch(name) {
    if (decoded.has(name)) return decoded.get(name);
    if (missing.has(name) || !isRead(name)) return void missing.add(name);
    const text = atob(document.getElementById(name).textContent), bytes = new Uint8Array(text.length);
    for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
    return decoded.set(name, new DataView(bytes.buffer)).get(name);
  },
  whyMissing: () => (document.readyState === "loading" ? "still loading" : "not in this page"),
  drawn(link) { // a browser limits how often the URL may change
    clearTimeout(timer);
    timer = setTimeout(() => history.replaceState(state.written, "", `#${link}`), 100);
  },
};

const pageModel = {
  get: (name) => state[name],
  set: (name, value) => ((state[name] = value), listeners[`change:${name}`]()),
  on: (event, listener) => (listeners[event] = listener),
  save_changes() {},
};

// A tab's history keeps the time at which its page was written, and a shared link does not.
// So a page that was written again opens at its own weight on a reload, and every link still works.
const shown = explorer(pageModel, pageHost, document.querySelector("main"));
const followLink = () => shown.open(location.hash.slice(1));
addEventListener("hashchange", followLink);
if (history.state === null || history.state === state.written) followLink();

const whileLoading = setInterval(() => [...missing].filter((name) => isRead(name) && missing.delete(name)).length && shown.redraw(), 100);
addEventListener("DOMContentLoaded", () => (clearInterval(whileLoading), missing.clear(), shown.redraw()));
