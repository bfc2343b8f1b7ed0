// The rooflines under the latency curves, and the points that lie below their own.

function pointsBelow(curves) {
  const points = curves.flatMap((curve) => curve.tokens.map((tokens, i) => ({ tokens, ms: curve.ms[i], least: curve.roofline_ms?.[i] })));
  return points.filter(({ ms, least }) => ms < least);
}

/** Returns a series' `notes` for these points. */
const notesBelow = (points) => Object.fromEntries(points.map(({ tokens }) => [tokens, "below the roofline"]));

/** Returns one roofline for the curves of each device, and a ring for each point below one. */
function rooflineSeries(curves) {
  const rooflines = [];
  for (const curve of curves.filter((each) => each.roofline_ms)) {
    const points = curve.tokens.map((tokens, i) => [tokens, curve.roofline_ms[i]]);
    // Two layers on one device have two rooflines if, say, only one of them has gated experts.
    const sameDevice = rooflines.filter((each) => each.device === curve.device);
    const same = sameDevice.find(({ at }) => points.every(([tokens, ms]) => (at.get(tokens) ?? ms) === ms));
    const name = `Roofline of ${sameDevice.length ? curve.name : curve.device}`;
    if (same) points.forEach(([tokens, ms]) => same.at.set(tokens, ms));
    else rooflines.push({ name, device: curve.device, at: new Map(points), mark: rooflineMark(curve.look) });
  }
  const lines = rooflines.map(({ name, at, mark }) => {
    const x = [...at.keys()].sort((a, b) => a - b);
    return { name, mark, x, y: x.map((tokens) => at.get(tokens)) };
  });
  const below = pointsBelow(curves);
  const rings = { name: "Below the roofline", x: column(below, "tokens"), y: column(below, "ms"), mark: ringMark(), isOverlay: true };
  return [...lines, rings];
}

function explainRoofline(curves) {
  const without = curves.filter((curve) => !curve.roofline_ms && !curve.interpreted && curve.operation === data.whole_layer);
  const sentences = [
    curves.some((curve) => curve.roofline_ms) && "The roofline is the least time that the device can take.",
    without.length && `No roofline is known for ${unique(column(without, "device")).join(" or ")} with these weights and this routing.`,
    pointsBelow(curves).length &&
      "A ringed point lies below it, as when the weights stayed in the L2 cache or fewer experts were read, so a server may be slower.",
  ];
  say("roofline-note", sentences.filter(Boolean).join(" "));
}
