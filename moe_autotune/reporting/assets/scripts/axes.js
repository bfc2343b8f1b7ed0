// The plots' axes. Besides Plotly's layout, each has the `title` and the `format` of its values,
// which the plot's table and its tooltip use too. A `unit` follows each series' name in that table.

const PIXELS_PER_TICK = 64;
const PIXELS_PER_DIGIT = 8;

function tokenAxis() {
  const layout = (counts, width) => {
    const [least, most] = [Math.min(...counts), Math.max(...counts)];
    const doublingsPerTick = Math.max(1, Math.ceil(Math.log2(most / least) / (width / PIXELS_PER_TICK)));
    const ticks = [];
    for (let tick = 1; tick <= most; tick *= 2 ** doublingsPerTick) ticks.push(tick);
    const inRange = ticks.filter((tick) => tick >= least);
    const range = [Math.log10(least) - 0.12, Math.log10(most) + 0.12];
    return { type: "log", range, tickvals: inRange.length > 1 ? inRange : unique([least, most]), tickformat: ",d", tickangle: 0 };
  };
  return { title: "Tokens in a step", format: whole, layout };
}

function logAxis(title, unit, format) {
  const layout = (values) => {
    const span = Math.max(...values) / Math.min(...values);
    // Close values are easier to read on even ticks.
    if (span < 5) return { type: "linear", tickformat: ",.4~r" };
    return { type: "log", dtick: span > 3000 ? 1 : span > 10 ? "D2" : "D1", tickformat: ",.3~r" };
  };
  return { title, unit, format, layout };
}

const latencyAxis = () => logAxis("Latency in ms", "ms", fourDigits);

const shareAxis = (title) => ({ title, format: percent, layout: () => ({ type: "linear", tickformat: ".0%" }) });

/** Every range is named. The names are turned if they are too wide to stand side by side. */
function rangeAxis(title) {
  const layout = (names, width) => {
    const longest = Math.max(...names.map((name) => name.length));
    const fits = longest * PIXELS_PER_DIGIT < (width - 80) / names.length;
    return { type: "category", dtick: 1, showgrid: false, tickangle: fits ? 0 : width < 700 ? -90 : -35, automargin: true };
  };
  return { title, format: String, layout };
}
