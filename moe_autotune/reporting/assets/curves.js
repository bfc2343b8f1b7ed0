const FILTERS = ["shape", "layout", "dtype", "distribution"];

function showCurves(curves) {
  const names = [...new Set(column(curves, "name"))];
  const update = () => drawCurves(narrow(curves), names);
  FILTERS.forEach((filter) => (byId(filter).onchange = update));
  update();
}

// Each filter offers what those before it leave. It keeps its choice if it can, and else takes
// the one that the most sources have.
function narrow(curves) {
  for (const filter of FILTERS) {
    const select = byId(filter), sources = new Map();
    for (const curve of curves) sources.set(curve[filter], (sources.get(curve[filter]) ?? new Set()).add(curve.name));
    const values = [...sources.keys()].sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
    const widest = values.reduce((a, b) => (sources.get(b).size > sources.get(a).size ? b : a));
    const chosen = sources.has(select.value) ? select.value : widest;
    const count = (value) => (sources.get(value).size > 1 ? ` (${sources.get(value).size} sources)` : "");
    select.replaceChildren(...values.map((value) => new Option(value + (filter === "shape" ? count(value) : ""), value)));
    select.value = chosen;
    curves = curves.filter((curve) => curve[filter] === chosen);
  }
  return curves;
}

function geometricMean(ratios) {
  const known = ratios.filter(Boolean);
  return known.length ? Math.exp(known.reduce((sum, ratio) => sum + Math.log(ratio), 0) / known.length) : null;
}

function drawCurves(curves, names) {
  curves.sort((a, b) => a.interpreted - b.interpreted || names.indexOf(a.name) - names.indexOf(b.name));
  const colour = (curve) => COLOURS[(names.length > COLOURS.length ? curves.indexOf(curve) : names.indexOf(curve.name)) % COLOURS.length];
  const baseline = new Map(curves[0].tokens.map((tokens, i) => [tokens, curves[0].ms[i]]));
  const ratios = (curve) => curve.tokens.map((tokens, i) => (!curve.interpreted && curve.ms[i] / baseline.get(tokens)) || null);
  const xaxis = () => tokenAxis(curves.flatMap((curve) => curve.tokens));

  const absent = names.filter((name) => !curves.some((curve) => curve.name === name));
  byId("absent").textContent = absent.length ? `No rows for this choice: ${absent.join("; ")}` : "";
  byId("emulated-rows").hidden = !curves.some((curve) => curve.interpreted);
  const compared = curves.filter((curve) => !curve.interpreted);
  byId("ratios").hidden = compared.length < 2;

  const latencies = curves.flatMap((curve) => [
    line(curve.name, curve.tokens, curve.ms, colour(curve), { legendgroup: curve.name }),
    ...roofline("roofline", curve.tokens, curve.roofline_ms, colour(curve), { legendgroup: curve.name, showlegend: false }),
  ]);
  draw("latency", latencies, { xaxis: xaxis(), yaxis: logAxis("ms", latencies), showlegend: true }, "");
  const relative = compared.length < 2 ? [] : compared.map(
    (curve) => line(curve.name, curve.tokens, ratios(curve), colour(curve), { connectgaps: true }),
  );
  draw("ratio", relative, { xaxis: xaxis(), yaxis: logAxis("times the baseline", relative) }, "");

  fillTable("sources", curves.map((curve) => [
    curve.name,
    curve.tokens.length,
    Math.min(...curve.ms).toFixed(3),
    Math.max(...curve.ms).toFixed(3),
    times(geometricMean(curve.roofline_ms.map((least, i) => least && curve.ms[i] / least))),
    times(geometricMean(ratios(curve))),
  ]));
}
