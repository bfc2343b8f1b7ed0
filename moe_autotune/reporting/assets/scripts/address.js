// The address holds the whole selection after its "#", and every view is drawn from it alone.
// A copied link, a reload, Back and Forward therefore all show the same thing.

let views = {};
let drawnAddress = null;

const selection = () => new URLSearchParams(location.hash.slice(1));
const addressOf = (values) => `#${new URLSearchParams(values)}`;

/** Shows the view in the address. `available` has a function for each view that draws it. */
function start(available) {
  views = Object.fromEntries(Object.entries(available).filter(([name]) => byId(`${name}-view`)));
  addEventListener("hashchange", () => location.hash === drawnAddress || draw());
  // A browser restores its own idea of the controls when the reader comes back to the page.
  addEventListener("pageshow", (event) => event.persisted && draw());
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

function currentView() {
  const names = Object.keys(views);
  return names.find((name) => name === selection().get("view")) ?? names[0];
}

/** `news` says which filters the reader's last choice has changed. */
function draw(news = null) {
  const view = currentView();
  const comesFromAnother = drawnAddress !== null && byId(`${view}-view`).hidden;
  const focused = document.activeElement?.id;
  drawnAddress = location.hash;
  for (const name of Object.keys(views)) {
    byId(`${name}-view`).hidden = name !== view;
    byId(`to-${name}`)?.setAttribute("aria-current", name === view ? "page" : "false");
  }
  // The view's tab leads back to this selection.
  byId(`to-${view}`)?.setAttribute("href", location.hash || addressOf({ view }));
  views[view](selection(), news);
  if (comesFromAnother) {
    scrollTo(0, 0);
    byId(`${view}-view`).querySelector("h2").focus({ preventScroll: true });
  } else if (focused) {
    // Controls inside a table are made anew, and a keyboard must not lose its place.
    byId(focused)?.focus({ preventScroll: true });
  }
}
