// Latency curves of several GPUs and engines for one layer, and their ratios to a baseline.

const sourceCount = (curves) => unique(column(curves, "source")).length;
const COMPARE_FILTERS = [
  { name: "model", title: "Model", wide: true, hint: (curves) => ` · ${plural(sourceCount(curves), "source")}` },
  { name: "layout", title: "Layout" },
  { name: "dtype", title: "Weights", hint: ([{ dtype }]) => (dtype === "float16" ? " or bfloat16" : "") },
  { name: "distribution", title: "Routing" },
];
const CURVE_NAMES = unique(column(data.curves, "name"));
const MOST_ABSENT_NAMED = 4;

function showComparison(address, news) {
  const { chosen, values } = showFilters("compare-filters", COMPARE_FILTERS, data.curves, address, news, sourceCount);
  const hidden = address.getAll("hide");
  const curves = chosen.map((curve, i) => ({
    ...curve,
    // A source keeps its look from one selection to the next, as long as there are looks enough.
    look: CURVE_NAMES.length > COLOURS.length ? i : CURVE_NAMES.indexOf(curve.name),
    isShown: !hidden.includes(curve.name),
  }));
  const shown = curves.filter((curve) => curve.isShown);
  const onGpu = shown.filter((curve) => !curve.interpreted);
  const baseline = onGpu.find((curve) => curve.name === address.get("baseline")) ?? onGpu[0];
  for (const curve of curves) curve.ratios = ratiosTo(baseline, curve);

  byId("emulated-rows").hidden = !curves.some((curve) => curve.interpreted);
  say("absent", absentText(curves));
  const change = (changes) => select({ ...values, ...changes });
  showTable("sources", "Sources", sourceColumns(curves, baseline, hidden, change), curves);
  showPlot("latency", {
    title: "Latency",
    series: [...shown.map(latencySeries), ...rooflineSeries(shown)],
    xAxis: tokenAxis(),
    yAxis: logAxis("Latency in ms", fourDigits),
    otherwise: "Every source is hidden. Tick one in the table above.",
  });
  showRatios(onGpu, baseline, curves);
  explainRoofline(shown);
}

function latencySeries(curve) {
  const notes = pointsBelow([curve]).map(({ tokens }) => [tokens, "below the roofline"]);
  return { name: curve.name, x: curve.tokens, y: curve.ms, mark: lineMark(curve.look), notes: Object.fromEntries(notes) };
}

/** Returns the curve's time over the baseline's at each of its token counts, or null. */
function ratiosTo(baseline, curve) {
  const theirs = new Map(baseline?.tokens.map((tokens, i) => [tokens, baseline.ms[i]]));
  return curve.tokens.map((tokens, i) => (theirs.has(tokens) && !curve.interpreted ? curve.ms[i] / theirs.get(tokens) : null));
}

function showRatios(onGpu, baseline, curves) {
  const canCompare = onGpu.some((curve) => curve !== baseline && curve.ratios.some(isKnown));
  const series = (curve) => ({
    name: curve.name + (curve === baseline ? " (baseline)" : ""), x: curve.tokens, y: curve.ratios, mark: lineMark(curve.look),
  });
  showPlot("ratio", {
    title: "Relative to the baseline",
    series: canCompare ? onGpu.map(series) : [],
    xAxis: tokenAxis(),
    yAxis: logAxis("Time over baseline", times),
    otherwise: `There is no ratio to plot, because ${whyNoRatio(onGpu, curves)}.`,
  });
}

function whyNoRatio(onGpu, curves) {
  if (curves.length === 1) return `only ${curves[0].name} has rows for this selection`;
  if (onGpu.length > 1) return "no other source has a token count in common with the baseline";
  return "fewer than two of the sources that are shown were timed on a GPU";
}

function absentText(curves) {
  const absent = unique(column(data.curves, "source")).filter((source) => !curves.some((curve) => curve.source === source));
  if (absent.length > MOST_ABSENT_NAMED) return `${absent.length} other sources have no rows for this selection.`;
  return absent.length ? `No rows for this selection: ${absent.join("; ")}.` : "";
}

function geometricMean(ratios) {
  const known = ratios.filter(isKnown);
  return known.length ? Math.exp(known.reduce((sum, ratio) => sum + Math.log(ratio), 0) / known.length) : null;
}

function sourceColumns(curves, baseline, hidden, change) {
  const showBox = (curve) => {
    const hide = curve.isShown ? [...hidden, curve.name] : hidden.filter((name) => name !== curve.name);
    const box = element("input", {
      type: "checkbox", id: `show-${curves.indexOf(curve)}`, checked: curve.isShown, onchange: () => change({ hide }),
    });
    const name = element("span", {}, curve.name, smallPrint(curve.origin));
    return element("label", { className: "source" }, box, legendKey(lineMark(curve.look)), name);
  };
  const baselineButton = (curve) => element("input", {
    type: "radio", name: "baseline", id: `baseline-${curves.indexOf(curve)}`, ariaLabel: `Baseline: ${curve.name}`,
    checked: curve === baseline, disabled: curve.interpreted || !curve.isShown,
    onchange: () => change({ baseline: curve.name }),
  });
  const overRoofline = (curve) => geometricMean(curve.roofline_ms?.map((least, i) => curve.ms[i] / least) ?? []);
  return [
    textColumn("Source", "name", { cell: showBox }),
    textColumn("From", "origin", { csvOnly: true }),
    textColumn("Kernel", "kernel", { csvOnly: true }),
    { title: "Baseline", value: (curve) => curve === baseline, cell: baselineButton },
    { title: "Time over baseline", value: (curve) => geometricMean(curve.ratios), format: times },
    { title: "Time over roofline", value: overRoofline, format: times },
    { title: "Token counts", value: (curve) => curve.tokens.length, format: whole },
    { title: "Least ms", value: (curve) => Math.min(...curve.ms), format: fourDigits },
    { title: "Most ms", value: (curve) => Math.max(...curve.ms), format: fourDigits },
  ];
}
