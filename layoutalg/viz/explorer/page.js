// The host in a page of its own. The pieces follow this script, and the address names the weight.

const state = JSON.parse(document.getElementById("state").textContent), listeners = {};
const decoded = new Map(), missing = new Set();
const isRead = (name) => document.getElementById(name)?.nextSibling; // the last node may be half read
let timer;

function fetchFromPage(name) {
  if (decoded.has(name)) return decoded.get(name);
  if (missing.has(name) || !isRead(name)) return void missing.add(name);
  const text = atob(document.getElementById(name).textContent), bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return decoded.set(name, new DataView(bytes.buffer)).get(name);
}

const pageModel = {
  get: (name) => state[name],
  set: (name, value) => ((state[name] = value), listeners[`change:${name}`]()),
  on: (event, listener) => (listeners[event] = listener),
  save_changes() { // a browser limits how often the address may change
    clearTimeout(timer);
    timer = setTimeout(() => history.replaceState(null, "", `#${state.point}`), 100);
  },
};

const shown = explorer(pageModel, fetchFromPage, document.querySelector("main"));
const followAddress = () => shown.go(location.hash.slice(1).replace(/%20|%2C/gi, " ") || String(state.point));
addEventListener("hashchange", followAddress);
followAddress();

function watchPieces() {
  if ([...missing].filter((name) => isRead(name) && missing.delete(name)).length) shown.drawArrivals();
}
const whileLoading = setInterval(watchPieces, 100);
addEventListener("DOMContentLoaded", () => (clearInterval(whileLoading), watchPieces()));
