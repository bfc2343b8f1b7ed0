// A plot, with its legend, its tooltip and the table of its values, all made from the same series.
// Plotly draws only the marks and the axes. Names never reach it, because it would parse them.
//
// A series is { name, x, y, mark }. With `isOverlay` it only marks points of other series, and
// with `notes` it has a remark for some of its x values, in the tooltip, the table and its file.

// In a crowded plot, a symbol on every point would hide the lines.
const MOST_SERIES_WITH_ALL_SYMBOLS = 8;
const FEW_SYMBOLS = 7;
const TIP_GAP_PIXELS = 14;

const drawnPlots = new Map();

/** Draws the plot into the element `id`, or says `otherwise` there if there is no series. */
function showPlot(id, { title, series, xAxis, yAxis, otherwise, hasOwnTable = false }) {
  if (!byId(id).children.length) buildPlot(id);
  series = series.map(withKnownPoints).filter((each) => each.x.length);
  byId(id).classList.toggle("empty", !series.length);
  say(`${id}-why`, series.length ? "" : otherwise);
  byId(`${id}-tip`).hidden = true;
  byId(`${id}-legend`).replaceChildren(...series.map((each) => element("li", {}, legendKey(each.mark), each.name)));

  const valued = series.filter((each) => !each.isOverlay);
  const xs = unique(valued.flatMap((each) => each.x));
  if (typeof xs[0] === "number") xs.sort((a, b) => a - b);
  const columns = valued.flatMap((each) => valueColumns(each, yAxis));
  const xColumn = { title: xAxis.title, value: (x) => x, format: xAxis.format };
  const details = byId(`${id}-details`);
  details.hidden = hasOwnTable;
  details.ontoggle = () => showTable(`${id}-values`, `${title}: ${yAxis.title}`, [xColumn, ...columns], details.open ? xs : []);
  details.ontoggle();

  const canvas = byId(`${id}-canvas`);
  canvas.ariaLabel = `${title}. The table below it has the values.`;
  drawnPlots.set(canvas, { id, series, valued, xs, xAxis, yAxis });
  // Painting measures the page, which is quicker once the whole view has been changed.
  queueMicrotask(() => paint(canvas));
}

function valueColumns({ name, at, notes = {} }, { unit, format }) {
  const cell = (x) => [format(at.get(x)), smallPrint(notes[x])];
  const values = { title: `${name} (${unit})`, value: (x) => at.get(x), format, cell };
  return Object.keys(notes).length ? [values, { title: `${name} (note)`, value: (x) => notes[x], csvOnly: true }] : [values];
}

function withKnownPoints(series) {
  if (series.isOverlay) return series;
  const at = new Map(series.x.map((x, i) => [x, series.y[i]]).filter(([, y]) => isKnown(y)));
  return { ...series, at, x: [...at.keys()], y: [...at.values()] };
}

function buildPlot(id) {
  const canvas = element("div", { id: `${id}-canvas`, className: "canvas", role: "img" });
  const summary = element("summary", {}, "The values, as a table");
  byId(id).className = "plot";
  byId(id).append(
    element("p", { id: `${id}-why`, className: "placeholder" }),
    element("div", { className: "frame" }, canvas, element("div", { id: `${id}-tip`, className: "tip" })),
    element("ul", { id: `${id}-legend`, className: "legend" }),
    element("details", { id: `${id}-details` }, summary, element("div", { id: `${id}-values` })),
  );
  // A finger does not leave the plot as a pointer does, so a tap elsewhere closes the tooltip.
  addEventListener("click", ({ target }) => canvas.contains(target) || (byId(`${id}-tip`).hidden = true));
  // The ticks depend on the width, so a plot is painted anew and not just stretched.
  new ResizeObserver(() => canvas.clientWidth && canvas.clientWidth !== canvas.layout?.width && paint(canvas)).observe(canvas);
}

function paint(canvas) {
  const { series, valued, xs, xAxis, yAxis } = drawnPlots.get(canvas);
  if (!series.length) return Plotly.purge(canvas);
  const [width, height] = [canvas.clientWidth, canvas.clientHeight];
  const axis = ({ title, layout }, values) => ({
    title: { text: title, standoff: 8 }, fixedrange: true, gridcolor: "#e7eaee", zeroline: false,
    ...layout(values, width),
  });
  const spike = { showspikes: true, spikemode: "across", spikethickness: 1, spikedash: "solid", spikecolor: "#8792a2" };
  const layout = {
    width, height,
    margin: { l: 60, r: 16, t: 8, b: 48 },
    font: { family: "system-ui, sans-serif", size: 12, color: "#1c2430" },
    xaxis: { ...axis(xAxis, xs), ...spike },
    yaxis: axis(yAxis, valued.flatMap((each) => each.y)),
    showlegend: false, hovermode: "x", hoverdistance: -1,
    // With a drag mode, Plotly would swallow the swipes that scroll the page.
    dragmode: false,
  };
  const traces = series.map(({ x, y, mark }) => ({ x, y, hoverinfo: "skip", ...structuredClone(mark.trace) }));
  if (valued.length > MOST_SERIES_WITH_ALL_SYMBOLS) {
    for (const trace of traces) if (trace.line) trace.marker.maxdisplayed ??= FEW_SYMBOLS;
  }
  // Plotly would give each series' nearest point, even at another x. So only this unseen trace
  // takes the pointer, and the tooltip looks up every series at exactly its x.
  const y = xs.map((x) => valued.find((each) => each.at.has(x)).at.get(x));
  traces.push({ x: xs, y, mode: "markers", opacity: 0, hoverinfo: "none" });

  const isNew = !canvas.data;
  Plotly.react(canvas, traces, layout, { displayModeBar: false });
  if (!isNew) return;
  canvas.on("plotly_hover", ({ points: [point] }) => showTip(canvas, point));
  // A tap counts as a click, and never as hovering. On a phone the tooltip lies below the plot.
  canvas.on("plotly_click", ({ points: [point] }) => showTip(canvas, point).scrollIntoView({ block: "nearest", behavior: "smooth" }));
  canvas.on("plotly_unhover", () => (byId(`${drawnPlots.get(canvas).id}-tip`).hidden = true));
}

function showTip(canvas, point) {
  const { id, valued, xs, xAxis, yAxis } = drawnPlots.get(canvas);
  const x = xs[point.pointIndex];
  // The rows are in the order in which the curves lie, from the top down.
  const fromTop = comparing({ value: (each) => each.at.get(x), format: yAxis.format, sorted: "descending" });
  const lines = [...valued].sort(fromTop).map((each) => {
    const value = each.at.has(x) ? yAxis.format(each.at.get(x)) : "no value";
    const name = element("span", {}, each.name, smallPrint(each.notes?.[x]));
    return element("li", {}, legendKey(each.mark), name, element("b", {}, value));
  });
  const tip = byId(`${id}-tip`);
  const heading = element("strong", {}, `${xAxis.title}: ${xAxis.format(x)}`);
  tip.replaceChildren(heading, smallPrint(yAxis.title), element("ul", {}, ...lines));
  // It lies on the wider side of the points, and clear of the bars, which fill their range's width.
  const [middle, width] = [(point.bbox.x0 + point.bbox.x1) / 2, canvas.clientWidth];
  const gap = typeof x === "number" ? TIP_GAP_PIXELS : Math.min(width / xs.length / 2, width / 4);
  tip.classList.toggle("left", middle > width / 2);
  tip.style.setProperty("--offset", `${Math.min(middle, width - middle) + gap}px`);
  tip.hidden = false;
  return tip;
}
