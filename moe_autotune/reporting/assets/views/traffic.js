// A layer's traffic beside the config that serves it. The histogram and the table share their ranges.

function showTraffic(layer) {
  const decisions = new Map(layer.decisions.map((each) => [each.tokens, each]));
  const ranges = layer.ranges.map((range) => ({ winner: "stock", ...decisions.get(range.raced_at), ...range }));
  const busiest = layer.counted ? ranges.reduce((a, b) => (b.time > a.time ? b : a)) : null;

  say("traffic-dates", trafficDates(layer));
  byId("traffic-dates").className = layer.counted ? "note" : layer.expired ? "warning" : "placeholder";
  say("busiest", busiest ? busiestText(busiest) : "");
  const x = ranges.map(rangeText);
  showPlot("traffic", {
    title: "Traffic",
    series: [
      { name: "Share of steps", x, y: column(ranges, "steps"), mark: barMark(true) },
      { name: "Share of MoE time", x, y: column(ranges, "time"), mark: barMark(false) },
    ],
    xAxis: rangeAxis("Tokens in a step"),
    yAxis: shareAxis("Share"),
    otherwise: "",
    hasOwnTable: true,
  });
  const isMarked = (range) => range === busiest;
  showTable("ranges", "Traffic and configs", rangeColumns(busiest), ranges, { isMarked });
  byId("ranges-note").hidden = !ranges.length;
}

const rangeText = ({ low, high }) => (low === high ? whole(low) : `${whole(low)}–${whole(high)}`);

function trafficDates({ counted, expired }) {
  const during = (dates) => (dates.includes(" to ") ? `from ${dates}` : `on ${dates}`);
  if (counted) {
    const rest = expired ? ` Expired, and left out: the traffic ${during(expired)}.` : "";
    return `Counted ${during(counted)}, on all servers with this layer and workload, whatever their environment.
      A step's weight halves every ${data.half_life_days} days.${rest}`;
  }
  if (!expired) return "No traffic is on record. A server counts it while the plugin is on.";
  return `Expired: the traffic was counted ${during(expired)}, and is used for only ${data.retention_days} days.
    No shares and no weighted gain can be given until a server counts again.`;
}

function busiestText(range) {
  const config = range.id
    ? `It is served by the winner ${range.winner} (id ${range.id}).`
    : `It is served by stock, ${range.raced_at ? "which no candidate beat" : "and has no result of a race"}.`;
  const tokens = `${rangeText(range)} ${range.high === 1 ? "token" : "tokens"}`;
  return `The busiest range is ${tokens}, with ${percent(range.time)} of the MoE time. ${config}`;
}

function rangeColumns(busiest) {
  const csvOnly = true;
  const config = (text) => element("code", {}, text);
  const winner = (range) => [config(range.winner), smallPrint(range.id ? `id ${range.id}` : range.raced_at ? "" : "not raced")];
  return [
    { title: "Tokens", cell: (range) => [element("data", {}, rangeText(range)), range === busiest && badge("busiest")] },
    numberColumn("From tokens", "low", whole, { csvOnly }),
    numberColumn("To tokens", "high", whole, { csvOnly }),
    numberColumn("Share of steps", "steps", percent),
    numberColumn("Share of MoE time", "time", percent),
    textColumn("Served by", "winner", { cell: winner }),
    textColumn("Winner id", "id", { csvOnly }),
    numberColumn("Raced at", "raced_at", whole),
    numberColumn("Stock ms", "stock_ms", fourDigits),
    numberColumn("Tuned ms", "winner_ms", fourDigits),
    numberColumn("Gain", "gain", times),
    textColumn("Stock config", "stock", { cell: (range) => config(range.stock ?? "n/a") }),
    textColumn("Raced on", "date", { csvOnly }),
  ];
}
