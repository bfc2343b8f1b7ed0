// The details of one layer group in one environment, for one workload.

const LAYER_FILTERS = [
  { name: "model", title: "Model", wide: true, wasCalled: hadModelName },
  { name: "layer", title: "Layer", wasCalled: (layer, label) => isShortFor(label, layer.in_full.layer) },
  { name: "environment", title: "Environment", wide: true, wasCalled: (layer, label) => isShortFor(label, layer.in_full.environment) },
  { name: "workload", title: "Workload" },
  { name: "file", title: "File", isNeedless: (files) => files.length < 2 },
];

/** A layer's label lists all its models, and that list grows and shrinks with the cache. */
function hadModelName(layer, label) {
  return layer.model_names.some((name) => `, ${label}, `.includes(`, ${name}, `));
}

function showLayer(address, news) {
  const { chosen: [layer] } = showFilters("layer-filters", LAYER_FILTERS, data.layers, address, news);
  carryModel(layer.sizes, "compare", { model: layer.sizes, layout: layer.layout, dtype: layer.dtype });
  const timed = layer.date ? ` Last timed on ${layer.date}${layer.backend && `, on the backend ${layer.backend}`}.` : "";
  say("about", `${layer.about}.${timed}`);
  byId("emulated").hidden = !layer.interpreted;
  say("gain", times(layer.gain));
  say("best", times(layer.best));
  say("winner-steps", percent(layer.winner_steps));
  say("winner-time", percent(layer.winner_time));
  describeCsv([layer.model, layer.layer, layer.device, layer.workload], {
    Model: layer.model, Layer: layer.in_full.layer, Layout: layer.layout, GPU: layer.device,
    Environment: layer.environment, Workload: layer.workload, File: layer.file, Warning: warningOf(layer),
  });
  showTraffic(layer);
  showRace(layer.decisions);
  showLoad(layer);
  showBackends(layer, address);
}

function showRace(decisions) {
  const x = column(decisions, "tokens");
  const pointsUnder = (name) => decisions.filter((each) => each[name] < each.roofline_ms);
  const timed = (name) => ({ x, y: column(decisions, name), notes: notesBelow(pointsUnder(name)) });
  showPlot("race", {
    title: "Latency in the race",
    series: [
      { name: "Stock", ...timed("stock_ms"), mark: lineMark(1) },
      { name: "Tuned", ...timed("winner_ms"), mark: lineMark(0) },
      { name: "Roofline", x, y: column(decisions, "roofline_ms"), mark: rooflineMark(7) },
    ],
    xAxis: tokenAxis(),
    yAxis: latencyAxis(),
    otherwise: "This layer has no race whose result would be served.",
  });
  const below = column(pointsUnder("winner_ms"), "tokens");
  const doubt = `The time lies below the roofline at ${below.map(whole).join(", ")} tokens. A race takes care to read
    the weights from memory, so the L2 cache should not be the cause. Check the device's name and the layer's sizes.`;
  say("race-below", below.length ? doubt : "");
}

function showLoad(layer) {
  showPlot("load", {
    title: "Expert load",
    series: layer.loads.map(({ tokens, active, rows }, i) => ({
      name: `${plural(tokens, "token")}, ${active} active experts`, x: data.load_places, y: rows, mark: lineMark(i),
    })),
    xAxis: shareAxis("Place, from busiest to idlest expert"),
    yAxis: logAxis("Tokens sent to the expert", "tokens", fourDigits),
    otherwise: layer.routing_expired
      ? `Expired: the routing was sampled on ${layer.routing_expired}, over ${data.retention_days} days ago.`
      : "No routing is on record. Serve with MOE_AUTOTUNE_ROUTING=1 to sample it.",
  });
}
