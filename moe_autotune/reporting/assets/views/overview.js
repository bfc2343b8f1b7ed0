// The first view: a row for each model, environment and workload, which leads to its details.

const FIRST_ROWS = 50;
const DEFAULT_ORDER = "-gain";

function showOverview(address) {
  const find = address.get("find") ?? "";
  const words = find.toLowerCase().split(/\s+/);
  const found = data.layers.filter((layer) => words.every((word) => matches(layer, word)));
  const order = address.get("sort") ?? DEFAULT_ORDER;
  const columns = overviewColumns().map((each) => (each.sort ? sortable(each, order) : each));
  const sortedBy = columns.find((each) => each.sorted);
  if (sortedBy) found.sort(comparing(sortedBy));

  const most = address.has("all") ? Infinity : FIRST_ROWS;
  byId("overview-emulated").hidden = !found.some((layer) => layer.interpreted);
  describeCsv([find], {});
  showTable("overview", "Overview", columns, found, { most });
  const shown = Math.min(most, found.length);
  const all = plural(data.layers.length, "row");
  const among = found.length < data.layers.length ? `${plural(found.length, "matching row")}, out of ${all}` : all;
  const count = shown ? `Showing ${whole(shown)} of ${among}.` : `No row matches “${find}”.`;
  byId("overview-count").textContent = shown < data.layers.length ? count : "";
  byId("show-all").hidden = shown === found.length;
  byId("show-all").onclick = () => {
    select({ all: "1" });
    // The button is gone, so the keyboard goes on from the first of the new rows.
    byId("overview").querySelectorAll("tbody a")[FIRST_ROWS].focus();
  };
  if (byId("find").value !== find) byId("find").value = find;
  // A search is one step in the history, however many letters it has.
  byId("find").oninput = ({ target }) => select({ find: target.value || null }, { replace: Boolean(find) });
}

/** A model's id on the Hub also finds it in a folder of that name, or under the name of its sizes. */
function matches(layer, word) {
  const [model, name] = [layer.model.toLowerCase(), word.split("/").findLast(Boolean) ?? word];
  const likenedTo = /^shaped like (.*)/.exec(model)?.[1].split(" / ") ?? [];
  return searchText(layer).includes(word) || model.includes(name) || likenedTo.some((known) => name.startsWith(known));
}

function searchText(layer) {
  const texts = [layer.model, layer.layer, layer.environment, layer.workload, layer.file, layer.backend];
  const shortType = { bfloat16: "bf16", float16: "fp16" }[piecesOf(layer.layer)[0]];
  return [...texts, shortType, backendChoice(layer)].join(" ").toLowerCase();
}

function overviewColumns() {
  const hasSeveralFiles = unique(column(data.layers, "file")).length > 1;
  const link = (layer) => {
    const href = addressOf({ view: "layer", ...linkValues(LAYER_FILTERS, layer) });
    return element("a", { id: `details-${data.layers.indexOf(layer)}`, href }, layer.model);
  };
  const caveat = (layer) => (isKnown(layer.gain) ? gainCaveat(layer) : "");
  const steps = (layer) => [percent(layer.winner_steps), smallPrint(layer.interpreted && "interpreter")];
  const csvOnly = true;
  return [
    textColumn("Model", "model", { sort: "model", cell: (layer) => [link(layer), smallPrint(layer.layer)] }),
    textColumn("Layer", "layer", { csvOnly }),
    textColumn("Environment", "environment", { sort: "environment" }),
    textColumn("GPU", "device", { csvOnly }),
    textColumn("Workload", "workload", {
      sort: "workload",
      cell: (layer) => [layer.workload, hasSeveralFiles && smallPrint(layer.file)],
    }),
    textColumn("File", "file", { csvOnly }),
    numberColumn("Gain", "gain", times, {
      sort: "gain",
      cell: (layer) => [times(layer.gain), smallPrint(whyNoGain(layer) || caveat(layer))],
    }),
    { title: "Gain holds", value: caveat, csvOnly },
    { title: "Why no gain", value: whyNoGain, csvOnly },
    numberColumn("Steps on a winner", "winner_steps", percent, { sort: "steps", cell: steps }),
    textColumn("Backend", "backend", {
      sort: "backend",
      cell: (layer) => [layer.backend || "n/a", smallPrint(backendChoice(layer))],
    }),
    { title: "Backend race", value: backendChoice, csvOnly },
    textColumn("Last timed", "date", { sort: "date", cell: (layer) => element("time", {}, layer.date || "never") }),
    textColumn("Traffic counted", "counted", { csvOnly }),
    textColumn("Traffic expired", "expired", { csvOnly }),
    { title: "Warning", value: warningOf, csvOnly },
  ];
}

function whyNoGain(layer) {
  if (isKnown(layer.gain)) return "";
  if (layer.interpreted) return "interpreter";
  if (!layer.counted && layer.expired) return "traffic expired";
  return layer.decisions.length ? "no traffic" : "not raced";
}

/** Gives the column a button that sorts by it. `order` is a `sort` name, after a "-" if falling. */
function sortable(each, order) {
  const [rising, falling] = [each.sort, `-${each.sort}`];
  const sorted = order === rising ? "ascending" : order === falling ? "descending" : null;
  const first = each.format || each.sort === "date" ? falling : rising;
  const next = sorted ? (order === rising ? falling : rising) : first;
  const properties = { type: "button", id: `sort-${each.sort}`, onclick: () => select({ sort: next }) };
  return { ...each, sorted, heading: element("button", properties, each.title) };
}
