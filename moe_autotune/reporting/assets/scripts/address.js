// The address holds the whole selection after its "#", and every view is drawn from it alone.
// A copied link, a reload, Back and Forward therefore all show the same thing.

let views = {};
let drawnAddress = null;
/** By address, the scroll position and the focus with which the reader left that view. */
const places = new Map();
/** By view, the sizes of the model that its tab leads to. */
const tabModels = new Map();

const selection = () => new URLSearchParams(location.hash.slice(1));
const addressOf = (values) => `#${new URLSearchParams(values)}`;

/** Shows the view in the address. `available` has a function for each view that draws it. */
function start(available) {
  views = Object.fromEntries(Object.entries(available).filter(([name]) => byId(`${name}-view`)));
  addEventListener("hashchange", () => location.hash === drawnAddress || draw());
  // A browser restores its own idea of the controls when the reader comes back to the page.
  addEventListener("pageshow", (event) => {
    // Between views the browser would scroll too early, while the other view is still drawn.
    setTimeout(() => (history.scrollRestoration = "manual"));
    if (event.persisted) draw();
  });
  addEventListener("pagehide", () => (history.scrollRestoration = "auto"));
  // A link leads to the top of its view. Only Back and Forward lead to the former place.
  addEventListener("click", ({ target }) => places.delete(target.closest("a")?.hash));
  draw();
}

/** Adds a step to the history. A list sets a name several times, and null removes it. */
function select(changes, { news = null, replace = false } = {}) {
  const next = selection();
  next.set("view", currentView());
  for (const [name, value] of Object.entries(changes)) {
    next.delete(name);
    for (const each of [value ?? []].flat()) next.append(name, each);
  }
  if (replace) location.replace(addressOf(next));
  else location.hash = addressOf(next);
  draw(news);
}

/**
 * Makes the tab of the `other` view lead to `values`, if the reader has just chosen this model.
 * Looking at a view chooses nothing, so it does not undo a choice that was made in the other.
 */
function carryModel(sizes, other, values) {
  const isChosen = tabModels.get(currentView()) !== sizes && (selection().has("model") || !tabModels.has(other));
  tabModels.set(currentView(), sizes);
  const tab = byId(`to-${other}`);
  if (!tab || !values || !isChosen || tabModels.get(other) === sizes) return;
  const kept = [...new URLSearchParams(tab.hash.slice(1))].filter(([name]) => ["view", "baseline", "hide"].includes(name));
  tab.setAttribute("href", addressOf([...kept, ...Object.entries(values)]));
  tabModels.set(other, sizes);
}

function currentView() {
  const names = Object.keys(views);
  return names.find((name) => name === selection().get("view")) ?? names[0];
}

/** `news` says which filters the reader's last choice has changed. */
function draw(news = null) {
  const view = currentView();
  const comesFromAnother = drawnAddress !== null && byId(`${view}-view`).hidden;
  const focused = document.activeElement?.id;
  if (comesFromAnother) places.set(drawnAddress, { top: scrollY, focused });
  drawnAddress = location.hash;
  for (const name of Object.keys(views)) {
    byId(`${name}-view`).hidden = name !== view;
    byId(`to-${name}`)?.setAttribute("aria-current", name === view ? "page" : "false");
  }
  // The view's tab leads back to this selection.
  byId(`to-${view}`)?.setAttribute("href", location.hash || addressOf({ view }));
  views[view](selection(), news);
  if (comesFromAnother) {
    const place = places.get(drawnAddress);
    const control = place?.focused && byId(place.focused);
    (control || byId(`${view}-view`).querySelector("h2")).focus({ preventScroll: true });
    scrollTo(0, place?.top ?? 0);
  } else if (focused) {
    // Controls inside a table are made anew, and a keyboard must not lose its place.
    byId(focused)?.focus({ preventScroll: true });
  }
}
