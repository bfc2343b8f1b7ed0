// How a series looks, in the plot and in its legend. Colour is never the only cue: each series
// also has its own symbol, dashes or hatching.

const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#b8508a", "#a87000", "#3a9fd8", "#6a3d9a", "#444444"];
const SYMBOLS = [
  ["circle", "●"], ["square", "■"], ["triangle-up", "▲"], ["diamond", "◆"],
  ["triangle-down", "▼"], ["cross", "✚"], ["x", "✖"], ["star", "★"],
];
const DASHES = ["solid", "dash", "longdashdot"];

// When the symbols run out they start again, on other colours and with other dashes.
const roundOf = (index) => Math.floor(index / SYMBOLS.length);
const colourOf = (index) => COLOURS[index % COLOURS.length];
const symbolOf = (index) => SYMBOLS[(index + roundOf(index)) % SYMBOLS.length];

/** Returns the first free index whose colour and symbol the fewest of the `nearby` ones have. */
function mostDistinctLook(nearby, taken) {
  const count = taken.size + COLOURS.length * SYMBOLS.length;
  const free = [...Array(count).keys()].filter((index) => !taken.has(index));
  const [byColour, bySymbol] = [groupBy(nearby, colourOf), groupBy(nearby, symbolOf)];
  const clashes = (index) => (byColour.get(colourOf(index))?.length ?? 0) + (bySymbol.get(symbolOf(index))?.length ?? 0);
  return free.reduce((a, b) => (clashes(b) < clashes(a) ? b : a));
}

/** Each function below returns { trace, glyph, className, colour }: Plotly's style, and the legend's. */
function lineMark(index) {
  const [colour, [symbol, glyph], dash] = [colourOf(index), symbolOf(index), DASHES[roundOf(index) % DASHES.length]];
  const trace = { mode: "lines+markers", line: { color: colour, width: 1.75, dash }, marker: { symbol, size: 7 } };
  return { trace, glyph, className: dash, colour };
}

/** A roofline is dotted, and has a small copy of the symbol of the curve that it belongs to. */
function rooflineMark(index) {
  const { trace, glyph, colour } = lineMark(index);
  const line = { color: colour, width: 1.25, dash: "dot" };
  const marker = { symbol: `${trace.marker.symbol}-open`, size: 5, maxdisplayed: 6 };
  return { trace: { mode: "lines+markers", line, marker }, glyph, className: "dot", colour };
}

function ringMark() {
  const marker = { symbol: "circle-open", size: 16, color: "#1c2430", line: { width: 1.5 } };
  return { trace: { mode: "markers", marker }, glyph: "◯", className: "", colour: marker.color };
}

function barMark(isHatched) {
  const colour = isHatched ? "#6b7789" : COLOURS[0];
  const pattern = isHatched ? { shape: "/", size: 6, solidity: 0.4 } : {};
  const trace = { type: "bar", marker: { color: colour, pattern, line: { color: colour, width: 1 } } };
  return { trace, glyph: isHatched ? "▨" : "■", className: "bar", colour };
}

function legendKey({ glyph, className, colour }) {
  const key = element("span", { className: `key ${className}`, ariaHidden: "true" }, glyph);
  key.style.color = colour;
  return key;
}
