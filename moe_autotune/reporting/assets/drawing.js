// Names come from other people's files. They reach the page as text, and Plotly escaped.

const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#444"];
const byId = (id) => document.getElementById(id);
const escaped = (text) => text.replace(/[&<>]/g, (sign) => `&#${sign.charCodeAt(0)};`);
const times = (ratio) => (ratio ? `${ratio.toFixed(2)}x` : "n/a");
const column = (rows, name) => rows.map((row) => row[name]);

function line(name, x, y, color, more = {}) {
  const style = { line: { color, width: 2 }, marker: { size: 5 }, hovertemplate: "%{y:.4~g}" };
  return { name: escaped(name), x, y, mode: "lines+markers", ...style, ...more };
}

function roofline(name, x, y, color, more = {}) {
  if (!y.some(Boolean)) return [];
  return [line(name, x, y, color, { mode: "lines", line: { color, width: 1.5, dash: "dot" }, ...more })];
}

function tokenAxis(counts) {
  const largest = Math.max(...counts), step = largest > 512 ? 4 : 2, tickvals = [];
  for (let tick = 1; tick <= largest; tick *= step) tickvals.push(tick);
  return { title: { text: "tokens in a step" }, type: "log", tickvals, tickformat: ",d", hoverformat: ",d" };
}

function logAxis(text, traces) {
  const values = traces.flatMap((trace) => trace.y).filter(Boolean);
  const span = Math.max(...values) / Math.min(...values);
  return { title: { text }, type: "log", dtick: span > 300 ? 1 : span > 6 ? "D2" : undefined, tickformat: ",.3~r" };
}

function draw(id, traces, layout, otherwise) {
  const plot = byId(id);
  Plotly.purge(plot);
  plot.textContent = traces.length ? "" : otherwise;
  plot.classList.toggle("empty", !traces.length);
  if (!traces.length) return;
  const usual = {
    margin: { l: 60, r: 12, t: 8, b: 48 },
    font: { family: "system-ui, sans-serif", size: 12 },
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", tracegroupgap: 0 },
    hovermode: "x unified",
    hoverlabel: { namelength: -1 },
  };
  Plotly.newPlot(plot, traces, { ...usual, ...layout }, { responsive: true, displayModeBar: false });
}

function fillTable(id, rows) {
  const table = byId(id), body = table.tBodies[0], headings = table.tHead.rows[0].cells;
  body.replaceChildren();
  for (const cells of rows) {
    const row = body.insertRow();
    cells.forEach((cell, i) => Object.assign(row.insertCell(), { textContent: cell, className: headings[i].className }));
  }
  return body.rows;
}
