function showLayers(layers) {
  const select = byId("layer");
  select.append(...layers.map((layer) => new Option(layer.title)));
  select.onchange = () => showLayer(layers[select.selectedIndex]);
  select.onchange();
}

function showLayer(layer) {
  byId("about").textContent = layer.about;
  byId("emulated").hidden = !layer.interpreted;
  byId("gain").textContent = times(layer.gain);
  byId("best").textContent = times(layer.best);
  byId("tuned-share").textContent = layer.tuned_share === null ? "n/a" : `${Math.round(100 * layer.tuned_share)}%`;
  drawRace(layer.decisions);
  drawTraffic(layer.traffic);
  draw(
    "load",
    layer.loads.map((load, i) => line(`${load.tokens} tokens`, load.places, load.rows, COLOURS[i])),
    {
      xaxis: { title: { text: "active experts, busiest first" }, hoverformat: ".0f" },
      yaxis: { title: { text: "tokens sent to the expert" }, rangemode: "tozero" },
      showlegend: true,
    },
    "No routing is on record. Serve with MOE_AUTOTUNE_ROUTING=1 to sample it.",
  );
  fillTable("winners", layer.decisions.map((d) => [
    d.tokens, d.stock_ms.toFixed(3), d.winner_ms.toFixed(3), d.gain, d.winner, d.stock, d.id,
  ]));
}

function drawRace(decisions) {
  const tokens = column(decisions, "tokens");
  const traces = !tokens.length ? [] : [
    line("stock", tokens, column(decisions, "stock_ms"), COLOURS[0]),
    line("tuned", tokens, column(decisions, "winner_ms"), COLOURS[1]),
    ...roofline("roofline", tokens, column(decisions, "roofline_ms"), "#596474"),
  ];
  draw("race", traces, { xaxis: tokenAxis(tokens), yaxis: logAxis("ms", traces) }, "This layer was not raced.");
}

// A bar for each doubling, as prefill alone brings thousands of counts.
function drawTraffic(traffic) {
  const bins = traffic.map((count) => Math.ceil(Math.log2(count.tokens)));
  const powers = Array.from({ length: Math.max(-1, ...bins) + 1 }, (_, power) => power);
  const bar = (name, field, color) => ({
    name, type: "bar", marker: { color }, hovertemplate: "%{y:.1%}",
    x: powers.map((power) => String(2 ** power)),
    y: powers.map((power) => traffic.reduce((sum, count, i) => sum + (bins[i] === power) * count[field], 0)),
  });
  draw(
    "traffic",
    powers.length ? [bar("share of steps", "steps", "#a8b3c2"), bar("share of MoE time", "time", COLOURS[0])] : [],
    { xaxis: { title: { text: "tokens in a step, up to" }, type: "category" }, yaxis: { tickformat: ".0%" } },
    "No traffic is on record. A server counts it while the plugin is on.",
  );
}
