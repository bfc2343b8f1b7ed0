// Latency curves of several GPUs and engines for one layer, and their ratios to a baseline.

const sourceCount = (curves) => unique(column(curves, "source")).length;
const COMPARE_FILTERS = [
  {
    name: "operation", title: "Operation",
    hint: ([{ operation }]) => (operation === data.whole_layer ? " (the whole layer)" : ""),
    isNeedless: (operations) => operations.every((operation) => operation === data.whole_layer),
  },
  {
    name: "model", title: "Model", wide: true,
    hint: (curves) => ` · ${plural(sourceCount(curves), "source")}`,
    wasCalled: ({ sizes }, label) => label === sizes || label.endsWith(` (${sizes})`),
  },
  { name: "layout", title: "Layout", keepsModel: true },
  {
    name: "dtype", title: "Weights", keepsModel: true,
    hint: ([{ dtype }]) => (dtype === "float16" ? " or bfloat16" : ""), isAlike: shareNumberType,
  },
  { name: "distribution", title: "Routing", keepsModel: true },
];
const MOST_ABSENT_NAMED = 4;

/** Whether two kinds of weights differ only in their scales or activations, as fp8 and fp8_block do. */
function shareNumberType(one, other) {
  return one.split("_").some((word) => /(fp|int)\d/.test(word) && other.split("_").includes(word));
}

function showComparison(address, news) {
  if (!isKnown(data.curves[0].look)) {
    assignLooks([...groupBy(data.curves, (curve) => JSON.stringify(linkValues(COMPARE_FILTERS, curve))).values()]);
  }
  const asked = new URLSearchParams(address);
  if (!asked.has("operation") && data.curves.some(({ operation }) => operation === data.whole_layer)) {
    asked.set("operation", data.whole_layer);
  }
  // The reader's next choice writes the baseline into the address, even if it is only the first source.
  const keep = () => ({ baseline: address.get("baseline") ?? (baseline && curves.length > 1 ? identityText(baseline) : null) });
  const { chosen, values } = showFilters("compare-filters", COMPARE_FILTERS, data.curves, asked, news, { weigh: sourceCount, keep });
  const hidden = new Map(address.getAll("hide").map((linked) => [linked, nearestTo(linked, [...chosen, ...data.curves])?.look]));
  const curves = chosen.map((curve) => ({ ...curve, isShown: ![...hidden.values()].includes(curve.look) }));
  const { baseline, notice } = baselineAmong(curves, address.get("baseline"));
  byId("comparison").hidden = !curves.length;
  if (!curves.length) return;
  const layers = data.layers.filter(({ sizes }) => sizes === curves[0].sizes);
  const layer = layers.find(({ layout, dtype }) => layout === values.layout && dtype === values.dtype) ?? layers[0];
  carryModel(curves[0].sizes, "layer", layer && linkValues(LAYER_FILTERS, layer));
  const shown = curves.filter((curve) => curve.isShown);
  for (const curve of curves) curve.ratios = ratiosTo(baseline, curve);

  byId("emulated-rows").hidden = !curves.some((curve) => curve.interpreted);
  say("other-operation", values.operation === data.whole_layer ? "" : `These rows time only “${values.operation}”, not the whole layer.`);
  say("baseline-news", notice);
  say("ratio-note", `Below 1 is faster than the baseline, ${baseline?.name}.`);
  say("absent", absentText(curves));
  describeComparison(values, shown, baseline);
  const change = (changes) => select({ ...values, ...keep(), ...changes });
  showTable("sources", "Sources", sourceColumns(curves, baseline, hidden, change), curves);
  showPlot("latency", {
    title: "Latency",
    series: [...shown.map(latencySeries), ...rooflineSeries(shown)],
    xAxis: tokenAxis(),
    yAxis: latencyAxis(),
    otherwise: "Every source is hidden. Tick one in the table above.",
  });
  showRatios(shown.filter((curve) => !curve.interpreted), baseline, curves);
  explainRoofline(shown);
}

function describeComparison({ model, layout, dtype, distribution, operation }, shown, baseline) {
  const devices = unique(column(shown, "device"));
  const interpreted = column(shown.filter((curve) => curve.interpreted), "name");
  describeCsv([model.split(" (")[0], layout, dtype, distribution, devices.length === 1 ? devices[0] : plural(devices.length, "GPU")], {
    Model: model, Layout: layout, Weights: dtype, Routing: distribution, Operation: operation, GPU: devices.join("; "),
    "Ratios are to": baseline?.name, Warning: interpreted.length ? `${interpreted.join("; ")}: ${data.interpreter_note}` : "",
  });
}

function latencySeries(curve) {
  return { name: curve.name, x: curve.tokens, y: curve.ms, mark: lineMark(curve.look), notes: notesBelow(pointsBelow([curve])) };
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
    yAxis: logAxis("Time over baseline", "time over baseline", times),
    otherwise: `There is no ratio to plot, because ${whyNoRatio(onGpu, baseline, curves)}.`,
  });
}

function whyNoRatio(onGpu, baseline, curves) {
  if (curves.length === 1) return `only ${curves[0].name} has rows for this selection`;
  if (onGpu.some((curve) => curve !== baseline)) return "no other source has a token count in common with the baseline";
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
    const others = [...hidden.keys()].filter((linked) => hidden.get(linked) !== curve.look);
    const hide = curve.isShown ? [...others, identityText(curve)] : others;
    const box = element("input", {
      type: "checkbox", id: `show-${curves.indexOf(curve)}`, checked: curve.isShown, onchange: () => change({ hide }),
    });
    const name = element("span", {}, curve.name, smallPrint(curve.origin));
    return element("label", { className: "source" }, box, legendKey(lineMark(curve.look)), name);
  };
  const baselineButton = (curve) => element("input", {
    type: "radio", name: "baseline", id: `baseline-${curves.indexOf(curve)}`, ariaLabel: `Baseline: ${curve.name}`,
    checked: curve === baseline, disabled: curve.interpreted,
    // A source that stands in for an absent baseline is checked already, so choosing it is no change.
    onclick: () => change({ baseline: identityText(curve) }),
  });
  const overRoofline = (curve) => geometricMean(curve.roofline_ms?.map((least, i) => curve.ms[i] / least) ?? []);
  const belowNote = (curve) => pointsBelow([curve]).length && smallPrint(`${plural(pointsBelow([curve]).length, "point")} below it`);
  return [
    textColumn("Source", "name", { cell: showBox }),
    textColumn("GPU", "device", { csvOnly: true }),
    textColumn("From", "origin", { csvOnly: true }),
    textColumn("Kernel", "kernel", { csvOnly: true }),
    { title: "Baseline", value: (curve) => curve === baseline, cell: baselineButton },
    { title: "Time over baseline", value: (curve) => geometricMean(curve.ratios), format: times },
    { title: "Time over roofline", value: overRoofline, format: times, cell: (curve) => [times(overRoofline(curve)), belowNote(curve)] },
    { title: "Points below the roofline", value: (curve) => curve.roofline_ms && pointsBelow([curve]).length, csvOnly: true },
    { title: "Token counts", value: (curve) => curve.tokens.length, format: whole },
    { title: "Least ms", value: (curve) => Math.min(...curve.ms), format: fourDigits },
    { title: "Most ms", value: (curve) => Math.max(...curve.ms), format: fourDigits },
    { title: "Warning", value: warningOf, csvOnly: true },
  ];
}
